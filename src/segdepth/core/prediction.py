"""The fused prediction for an image or a batch."""

import io
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from segdepth.core import calibration as bounds
from segdepth.core.calibration import Calibration
from segdepth.core.camera import Camera
from segdepth.core.domain import Domain

if TYPE_CHECKING:
    from segdepth.inference.points import PointCloud
    from segdepth.inference.regions import Regions

# Metres; depth up to an unknown scale; or inverse depth (nearer is larger) up to an unknown scale and shift.
DepthKind = Literal["metric", "relative", "inverse"]


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """Maps at the image's size, with a leading batch axis if they are for a batch. An absent task's are None.

    The masks, sets and intervals are None unless the model is calibrated for them, and are computed on first use.

    Attributes:
        labels: int64 (H, W), the most probable class.
        entropy: float32 (H, W), nats: the entropy of the mean probabilities.
        entropy_epistemic: float32 (H, W), nats: the part of `entropy` that comes from samples disagreeing.
        depth: float32 (H, W), metres if `depth_kind` is "metric".
        depth_kind: Otherwise "relative", for depth up to a scale, or "inverse", for its inverse up to scale and shift.
        depth_confirmed: bool (H, W): where known depths bear the depth out. None without any.
        depth_var: float32 (H, W), square metres: the mean variance plus the variance of the means.
        depth_var_epistemic: float32 (H, W), square metres: the variance of the means.
        unfamiliarity: float32 (), higher the less the image resembles the training data.
        class_uncertainty: float (H, W), a measure of the user's own, higher where less certain.
        depth_uncertainty: The same for depth.
        image: uint8 (H, W, 3), the RGB image that was predicted.
        domain: The model's class names, class colours and depth range.
        camera: The image's, and in its `source` where it came from; None if it is unknown.
        seconds: A video frame's timestamp.
        calibration: The model's, with the levels and risks of the masks, sets and intervals.
    """

    labels: Tensor | None = None
    entropy: Tensor | None = None
    entropy_epistemic: Tensor | None = None
    depth: Tensor | None = None
    depth_var: Tensor | None = None
    depth_var_epistemic: Tensor | None = None
    unfamiliarity: Tensor | None = None
    calibration: Calibration | None = None
    class_uncertainty: Tensor | None = None
    depth_uncertainty: Tensor | None = None
    image: Tensor | None = None
    domain: Domain | None = None
    camera: Camera | None = None
    seconds: float | None = None
    depth_kind: DepthKind = "metric"
    depth_confirmed: Tensor | None = None
    _probs: Callable[[], Tensor] | None = None
    _chunks: Callable[[], Iterable[Tensor]] | None = None

    @property
    def has_classes(self) -> bool:
        """Whether there are class probabilities. Asking does not compute them."""
        return self._probs is not None or self._chunks is not None

    @cached_property
    def probs(self) -> Tensor | None:
        """float32 (C, H, W), the mean probabilities. A very large map is computed only when it is first asked for."""
        if self._probs is not None:
            return self._probs()
        return None if self._chunks is None else torch.cat(list(self._chunks()), -2)

    def prob_chunks(self) -> Iterable[Tensor]:
        """Yield `probs` from top to bottom as float32 (C, rows, W). A very large map never exists whole."""
        if self._chunks is not None:
            return self._chunks()
        return [] if self.probs is None else [self.probs]

    @property
    def entropy_aleatoric(self) -> Tensor | None:
        """float32 (H, W), nats: the samples' mean entropy."""
        return _remainder(self.entropy, self.entropy_epistemic)

    @property
    def depth_var_aleatoric(self) -> Tensor | None:
        """float32 (H, W), square metres: the samples' mean variance."""
        return _remainder(self.depth_var, self.depth_var_epistemic)

    @cached_property
    def labels_trusted(self) -> Tensor | None:
        """bool (H, W): the labels to keep, at the calibrated risk. All false for an unfamiliar image."""
        trust = self.calibration.class_trust if self.calibration else None
        if trust is None or self.labels is None or self.entropy is None:
            return None
        return self._unless_unfamiliar(bounds.labels_trusted(self.labels, self.entropy, trust))

    @cached_property
    def depth_trusted(self) -> Tensor | None:
        """bool (H, W): the depths to keep, at the calibrated risk. In an unfamiliar image, only `depth_confirmed`."""
        trust = self.calibration.depth_trust if self.calibration else None
        if trust is None or self.depth is None or self.depth_var is None:
            return None
        trusted = self._unless_unfamiliar(bounds.depth_trusted(self.depth, self.depth_var, trust))
        return trusted if self.depth_confirmed is None else trusted | self.depth_confirmed

    @cached_property
    def class_sets(self) -> Tensor | None:
        """bool (C, H, W): the classes that cannot be ruled out, at the level that the model was calibrated for."""
        threshold = self.calibration.class_sets if self.calibration else None
        return None if threshold is None or self.probs is None else bounds.class_sets(self.probs, threshold)

    @cached_property
    def set_size(self) -> Tensor | None:
        """int32 (H, W): how many classes each of `class_sets` holds. It needs no whole map of probabilities."""
        threshold = self.calibration.class_sets if self.calibration else None
        if threshold is None or self.labels is None:
            return None
        return torch.cat([bounds.set_size(chunk, threshold) for chunk in self.prob_chunks()], -2)

    @property
    def depth_low(self) -> Tensor | None:
        """float32 (H, W), metres: the near end of the interval, at the level that the model was calibrated for."""
        return self._interval[0]

    @property
    def depth_high(self) -> Tensor | None:
        """float32 (H, W), metres: its far end."""
        return self._interval[1]

    @property
    def unfamiliar(self) -> Tensor | None:
        """bool (): whether the image is so unlike the training data that its calibration does not hold."""
        familiarity = self.calibration.familiarity if self.calibration else None
        return None if familiarity is None or self.unfamiliarity is None else self.unfamiliarity > familiarity.threshold

    @cached_property
    def _interval(self) -> tuple[Tensor | None, Tensor | None]:
        """Return the ends of the conformal depth interval, or (None, None) if depth is not calibrated."""
        threshold = self.calibration.depth_interval if self.calibration else None
        if threshold is None or self.depth is None or self.depth_var is None:
            return None, None
        return bounds.depth_interval(self.depth, self.depth_var, threshold)

    def __getitem__(self, index: int | slice | None) -> "Prediction":
        """Return the prediction for one image of a batch, or for several. None adds a batch axis."""
        return self._map(lambda tensor: tensor[index])

    def cpu(self) -> "Prediction":
        """Return the same maps on the host."""
        return self._map(Tensor.cpu)

    def points(self, trusted: bool = True) -> "PointCloud":
        """Return one image's point cloud, whose `save` writes a PLY file. It needs the camera, and depth in metres.

        Args:
            trusted: Keep only trusted depths, and none of the points that fly between two surfaces at a depth edge.
                False keeps every pixel.
        """
        from segdepth.inference.points import point_cloud

        return point_cloud(self, trusted)

    def regions(self, min_share: float = 0.0005) -> "Regions":
        """Return a list of one image's connected regions of a class, whose `save` writes a CSV file.

        Args:
            min_share: Regions that cover less of the image than this are left out.
        """
        from segdepth.inference.regions import find_regions

        return find_regions(self, min_share)

    def save(self, folder: str | os.PathLike[str], name: str = "prediction", **options: bool) -> None:
        """Write the files that `segdepth predict` writes for one image, such as `<name>.depth.png`, into `folder`.

        Args:
            options: `arrays=True` adds an .npz file, `overview=False` leaves the overview out, and `overwrite=True`
                replaces an earlier prediction of that name.
        """
        from segdepth.inference.writers import save_prediction

        save_prediction(self, folder, name, **options)

    def __repr__(self) -> str:
        maps = self.depth if self.labels is None else self.labels
        if maps is None:
            return "Prediction()"
        parts = [f"{maps.shape[-1]}×{maps.shape[-2]} pixels"]
        if maps.ndim == 3:
            parts.insert(0, f"batch of {len(maps)}")
        if self.labels is not None:
            parts.append(f"{len(self.domain.classes)} classes" if self.domain else "classes")
        if self.depth is not None:
            span = f"depth {float(self.depth.min()):.3g} to {float(self.depth.max()):.3g}"
            parts.append(f"{span} m" if self.depth_kind == "metric" else f"{self.depth_kind} {span}")
        for name, mask in (("labels", self.labels_trusted), ("depths", self.depth_trusted)):
            if mask is not None:
                parts.append(f"{float(mask.float().mean()):.0%} of {name} trusted")
        if self.unfamiliar is not None and self.unfamiliar.any():
            parts.append("unfamiliar" if maps.ndim == 2 else f"{int(self.unfamiliar.sum())} unfamiliar")
        return f"Prediction({', '.join(parts)})"

    def _repr_png_(self) -> bytes | None:
        """Return the overview of a single image for Jupyter to show."""
        if self.image is None or self.domain is None or self.image.ndim != 3:
            return None
        from segdepth.viz.overview import draw_overview

        content = io.BytesIO()
        draw_overview(self.image, self, self.domain).save(content, "PNG")
        return content.getvalue()

    def _unless_unfamiliar(self, trusted: Tensor) -> Tensor:
        ood = self.calibration.familiarity if self.calibration else None
        if ood is None or not ood.clears_masks or self.unfamiliar is None:
            return trusted
        return trusted & ~self.unfamiliar[..., None, None]

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Prediction":
        """Return a copy with `change` applied to every tensor, including the lazily computed probabilities."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        maps: dict[str, Any] = {name: change(value) for name, value in values.items() if isinstance(value, Tensor)}
        probs, chunks = self._probs, self._chunks
        return replace(
            self,
            **maps,
            _probs=None if probs is None else lambda: change(probs()),
            _chunks=None if chunks is None else lambda: map(change, chunks()),
        )

    def __getstate__(self) -> dict[str, Any]:
        # The function behind `probs` cannot be pickled, so its result travels instead.
        probs = self.probs
        return self.__dict__ | {"probs": probs, "_probs": None if probs is None else probs.detach, "_chunks": None}


def _remainder(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return None if total is None or part is None else (total - part).clamp(min=0)
