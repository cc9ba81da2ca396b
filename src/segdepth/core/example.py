"""One item of a dataset: an image and its ground truth."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from segdepth.core.camera import Camera

VOID = -1


@dataclass(frozen=True)
class Example:
    """An image with its ground truth.

    Attributes:
        id: Unique within its split.
        image: uint8 (H, W, 3), RGB.
        labels: int16 (H, W), class indices from 0 and `VOID` where there is none; None if the frame has no labels.
        depth: float32 (H, W), metres, and 0 where unknown; None if the frame has no depth. It may lie outside
            the domain's range: see `valid_depth`.
        original: If the image has been scaled, the `digest` that it had before.
        camera: For the image at its present size; None if it is unknown.
    """

    id: str
    image: Tensor
    labels: Tensor | None = None
    depth: Tensor | None = None
    original: str = ""
    camera: Camera | None = None

    def digest(self) -> str:
        """Return the hash of the image's pixels, by which a model records the frames that it has seen."""
        return self.original or image_digest(self.image)

    def truth(self) -> dict[str, Tensor]:
        """Return whichever of `labels` and `depth` are present. Stored fingerprints hash these, so add no key."""
        maps = {"labels": self.labels, "depth": self.depth}
        return {name: values for name, values in maps.items() if values is not None}


def valid_depth(depth: Tensor, depth_range: tuple[float, float]) -> Tensor:
    """Return a bool mask, shaped as `depth` (metres): finite, positive and inside the range, ends included."""
    depth = depth if depth.is_floating_point() else depth.float()
    limits = torch.finfo(depth.dtype)
    least, greatest = max(depth_range[0], limits.tiny), min(depth_range[1], limits.max)
    if least > greatest:
        return torch.zeros_like(depth, dtype=torch.bool)
    return depth.clamp(least, greatest) == depth  # one comparison, since each is slow on a CPU; NaN equals nothing


def nearest(old: int, new: int, device: torch.device | None = None) -> Tensor:
    """Return the source indices, int64 (new,), of nearest-neighbour resizing from `old` to `new` pixels."""
    return (2 * torch.arange(new, device=device) + 1) * old // (2 * new)


def image_digest(image: Tensor) -> str:
    """Return a hash of the size and pixels of a uint8 (H, W, 3) image."""
    digest = hashlib.sha256(str(tuple(image.shape)).encode())
    digest.update(image.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:20]
