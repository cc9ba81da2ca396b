"""Scores for any model, fed from the user's own loop."""

import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt, field_validator
from torch import Tensor

from segdepth.core.config import Settings, parse
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.limits import check_class_limit, check_pixels
from segdepth.metrics import validation as batch
from segdepth.metrics import validation as checks
from segdepth.metrics.collection import MetricCollection
from segdepth.metrics.distributed import Recent, is_distributed, is_first_process, pool
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.results import SCORES_FILE, Result
from segdepth.metrics.rows import is_named
from segdepth.metrics.settings import ClassMeasure, DepthMeasure, Protocol, Scoring
from segdepth.metrics.summary import summarise
from segdepth.storage.run_dir import open_run_dir

Maps = Tensor | ArrayLike | None
_Image = tuple[str, Estimate, Tensor | None, Tensor | None]
_USUAL_VOID = 255


class _Truth(Settings):
    classes: NonNegativeInt
    names: tuple[str, ...]
    depth_range: tuple[float, float] | None
    void: tuple[int, ...]

    model_config = Settings.model_config | {"allow_inf_nan": True}

    @field_validator("depth_range")
    @classmethod
    def _ordered(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends is not None and not 0 <= ends[0] < ends[1]:
            raise ValueError("give (least, greatest) in metres, with 0 ≤ least < greatest")
        return ends


class Scorer:
    """Scores every pixel of segmentation and depth predictions, in memory that grows only by a small row per image.

    >>> scorer = Scorer(classes=2)
    >>> scorer.update(probs=[[[[0.75, 0.75]], [[0.25, 0.25]]]], labels=[[[0, 1]]])
    >>> scorer.compute()["segmentation"]["ece"]
    0.25

    Args:
        classes: Their number or their names. Leave it out to score depth alone.
        depth_range: Metres between which the true depth is scored, ends included. Default: any positive depth.
        void: The label or labels that mean "none". Default: 255, unless that is a class.
        protocol: "masked", or "paper" to count pixels without truth as inaccurate in the threshold scores.
        scores: Names such as "miou", "auroc" or "depth.auroc"; the work for all others is skipped. Default: all.
        class_uncertainty: The entropy's "total", "aleatoric" or "epistemic" part; "confidence" for 1 − the top
            probability; or the map that is your "own". "auto" is your own if you give one, and else the total.
        depth_uncertainty: The same for the variance, with "relative" for deviation ÷ depth in place of "confidence".
        robust_factors: Factors f for the threshold median + f · MAD / 0.6745, besides 1 and 2.
        class_threshold: Adds the rule "fixed": one threshold for all images, in the unit of the uncertainty.
        depth_threshold: The same for depth.
        bins: The number of ECE's bins.
        depth_bands: Metres at which one distance band ends and the next begins.
        eigen_crop: Scores depth only inside Eigen's window of a 640×480 NYUv2 frame.
        check: False skips the passes that look for NaN, negative variance, bad sums and stray labels.
        sync: False keeps this scorer to its own process under torch.distributed.
    """

    def __init__(
        self,
        classes: int | Sequence[str] | None = None,
        depth_range: tuple[float, float] | None = None,
        void: int | Sequence[int] | None = None,
        protocol: Protocol = "masked",
        scores: Iterable[str] | None = None,
        *,
        class_uncertainty: ClassMeasure = "auto",
        depth_uncertainty: DepthMeasure = "auto",
        robust_factors: Sequence[float] = (),
        class_threshold: float | None = None,
        depth_threshold: float | None = None,
        bins: int = 15,
        depth_bands: Sequence[float] = Scoring().depth_bands,
        eigen_crop: bool = False,
        check: bool = True,
        sync: bool = True,
    ) -> None:
        settings = {
            "protocol": protocol,
            "scores": [scores] if isinstance(scores, str) else scores,
            "class_uncertainty": class_uncertainty,
            "depth_uncertainty": depth_uncertainty,
            "robust_factors": robust_factors,
            "class_threshold": class_threshold,
            "depth_threshold": depth_threshold,
            "bins": bins,
            "depth_bands": depth_bands,
            "eigen_crop": eigen_crop,
        }
        domain, self._void = _domain(classes, depth_range, void)
        unlabelled = [value for value in self._void if 0 <= value < len(domain.classes)]
        self._board = MetricCollection(domain, parse(Scoring, settings, "Scorer"), unlabelled)
        self._recent, self._check, self._sync = Recent(), check, sync

    @torch.inference_mode()
    def update(
        self,
        *,
        probs: Maps = None,
        logits: Maps = None,
        labels: Maps = None,
        depth: Maps = None,
        depth_var: Maps = None,
        true_depth: Maps = None,
        ids: Iterable[object] | None = None,
        entropy_epistemic: Maps = None,
        depth_var_epistemic: Maps = None,
        class_uncertainty: Maps = None,
        depth_uncertainty: Maps = None,
    ) -> None:
        """Counts a batch of tensors or arrays, on the device of the predictions. A batch that is refused adds nothing.

        Each task needs a prediction and a truth. Predictions smaller than the truth are upsampled bilinearly.

        Args:
            probs: float (B, C, H, W), summing to 1 over C; or (B, S, C, H, W) for S samples.
            logits: As `probs`, before the softmax.
            labels: integer (B, H, W), class indices from 0, or void.
            depth: float (B, H, W), metres; or (B, S, H, W) for S samples.
            depth_var: float, shaped as `depth`, square metres.
            true_depth: float (B, H, W), metres. Whatever is not finite, positive and in range is not scored.
            ids: B names or numbers. An id is counted once for each task, however often it comes.
            entropy_epistemic: float (B, H, W), nats: the epistemic part, if the samples are already fused.
            depth_var_epistemic: float (B, H, W), square metres: the same for `depth_var`.
            class_uncertainty: float (B, H, W), a measure of your own that is higher where less certain.
            depth_uncertainty: The same for depth.
        """
        tensors = batch.scorable(
            {
                "probs": probs,
                "logits": logits,
                "labels": labels,
                "depth": depth,
                "depth_var": depth_var,
                "true_depth": true_depth,
                "entropy_epistemic": entropy_epistemic,
                "depth_var_epistemic": depth_var_epistemic,
                "class_uncertainty": class_uncertainty,
                "depth_uncertainty": depth_uncertainty,
            }
        )
        first = next(iter(tensors.values()))
        with torch.autocast(first.device.type, enabled=False):
            images = [self._image(name, index, tensors) for index, name in enumerate(batch.image_ids(ids, len(first)))]
            for image in images:
                if ids is not None and self._is_shared():
                    self._add_revocably(image, len(images))
                else:
                    self._board.add(*image)

    def compute(self, protocol: Protocol | None = None) -> dict[str, Any]:
        """The content of scores.json, under the scorer's protocol or the one given. More batches may follow.

        Under torch.distributed every process must call it, and each gets the scores of all images.
        """
        return self._result(protocol).scores

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> dict[str, Any]:
        """As `compute`, and writes a result that `segdepth compare` reads. Only the first process writes."""
        result = self._result(None)
        if not all(is_named(image) for rows in result.rows.values() for image in rows.ids):
            raise SegdepthError("Scorer.save needs an id for every image, to pair results by. Pass ids to update.")
        if not self._sync or is_first_process():
            with open_run_dir(Path(folder), "score", {"predictions": "from a Scorer"}, overwrite=overwrite) as out:
                if out.has(SCORES_FILE):
                    raise SegdepthError(f"{folder} already holds a result. Choose another, or pass overwrite=True.")
                result.write(out)
        return result.scores

    def merge(self, other: "Scorer") -> None:
        """Adds the images of a scorer with the same settings and other ids."""
        self._board.require_alike(other._board, "The other Scorer")
        self._board.absorb(other._board.snapshot(), "The other Scorer")

    def reset(self) -> None:
        """Forgets every image."""
        self._board, self._recent = self._board.blank(), Recent()

    def _image(self, name: str, index: int, tensors: dict[str, Tensor]) -> _Image:
        source, classes = batch.describe(name, index), len(self._board.domain.classes)
        maps = {key: tensor[index] for key, tensor in tensors.items()}
        labels, true_depth = (maps.pop(key, None) for key in batch.TRUTHS)
        height, width = next(truth.shape for truth in (labels, true_depth) if truth is not None)
        check_pixels(height, width, source)
        if labels is not None and classes == 0:
            raise SegdepthError("This Scorer has no classes, but update got labels. Create it with classes=N.")
        checks.check_shapes(maps, classes, (height, width), source)
        if self._check:
            checks.check_values(maps, (height, width), source)
        if labels is not None:
            labels = checks.class_indices(labels, classes, self._void, f"{source}: labels", self._check)
        if true_depth is not None:
            checks.check_metres(true_depth, f"{source}: true_depth")
            true_depth = batch.metres(true_depth)
        return name, Estimate.of_maps(maps, (height, width), source), labels, true_depth

    def _add_revocably(self, image: _Image, batch_size: int) -> None:
        name, estimate, labels, depth = image
        due, alone = self._board.bases(*image), self._board.blank()
        alone.add(name, estimate, labels if "segmentation" in due else None, depth if "depth" in due else None)
        snapshots = alone.snapshot()
        self._board.absorb(snapshots, estimate.source)
        self._recent.keep(snapshots, at_least=batch_size)

    def _is_shared(self) -> bool:
        return self._sync and is_distributed()

    def _result(self, protocol: Protocol | None) -> Result:
        scoring = self._board.scoring.under(protocol)
        return summarise(pool(self._board, self._recent) if self._is_shared() else self._board, scoring)


def _domain(classes: Any, depth_range: Any, void: Any) -> tuple[Domain, tuple[int, ...]]:
    has_names = isinstance(classes, Iterable) and not isinstance(classes, str)
    names = list(classes) if has_names else []
    given = {"classes": len(names) if has_names else classes or 0, "names": names, "depth_range": depth_range}
    voids = () if void is None else [void] if isinstance(void, Integral) else void
    truth = parse(_Truth, given | {"void": voids}, "Scorer")
    check_class_limit(truth.classes, "Scorer")
    domain = Domain("", truth.names or tuple(map(str, range(truth.classes))), depth_range=truth.depth_range)
    return domain, (_USUAL_VOID,) if void is None and truth.classes <= _USUAL_VOID else truth.void
