"""Images and maps at the size at which they are drawn. The cost does not grow with the original's size."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segdepth.core.scene import nearest, valid_depth

Size = tuple[int, int]


def fit(size: Size, box: Size) -> Size:
    """The largest (height, width) inside `box` with the proportions of `size`."""
    scale = min(box[0] / size[0], box[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def pick(values: Tensor, size: Size) -> Tensor:
    """(H, W, ...) on any device to (*size, ...) on the host, by nearest neighbour, so that no value is invented."""
    rows, columns = (nearest(old, new, values.device) for old, new in zip(values.shape[:2], size, strict=True))
    return values.detach()[rows[:, None], columns].cpu()


def photo(image: Tensor, size: Size) -> Image.Image:
    """A uint8 (H, W, 3) image, resized smoothly."""
    if image.shape[0] > 3 * size[0] or image.shape[1] > 3 * size[1]:
        image = pick(image, (3 * size[0], 3 * size[1]))
    return Image.fromarray(image.cpu().numpy()).resize(size[::-1], Image.Resampling.BICUBIC)


def true_depth(depth: Tensor, depth_range: tuple[float, float], size: Size) -> np.ndarray:
    """float32 of `size` in metres, from (H, W) truth; NaN where it is not valid."""
    small = pick(depth, size).float()
    return small.where(valid_depth(small, depth_range), torch.nan).numpy()
