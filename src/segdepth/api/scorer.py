"""Scores for any model, fed from the user's own loop."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt, field_validator
from torch import Tensor

from segdepth.api.result import EvaluationResult
from segdepth.core.config import Settings, parse
from segdepth.core.domain import Domain, class_mismatch
from segdepth.core.errors import SegdepthError
from segdepth.core.limits import check_class_limit, check_pixels
from segdepth.core.prediction import Prediction
from segdepth.metrics.collection import MetricCollection, ScoredBatch
from segdepth.metrics.distributed import RecentImages, check_repeats, is_distributed, is_first_process, pool
from segdepth.metrics.pixels import on_host, working_device
from segdepth.metrics.plausibility import check_labels, check_true_depth
from segdepth.metrics.results import Result, flat_scores
from segdepth.metrics.rows import is_named, new_id
from segdepth.metrics.settings import Alignment, ClassMeasure, DepthMeasure, Protocol, Scoring
from segdepth.metrics.validation import (
    TWO_CLASSES,
    batch_from_arrays,
    check_class_count,
    check_finite,
    check_keys,
    check_metres,
    class_indices,
)
from segdepth.storage.arrays import CLASS_KEYS, DEPTH_KEYS, to_tensor

Maps = Tensor | ArrayLike | None

_USUAL_VOID = 255
_TRUTHS = ("labels", "true_depth")
_CALL = "Scorer.update"


class _TruthSettings(Settings):
    """The arguments of `Scorer` that describe the ground truth."""

    classes: NonNegativeInt
    names: tuple[str, ...]
    depth_range: tuple[float, float] | None
    void: tuple[int, ...]

    model_config = Settings.model_config | {"allow_inf_nan": True}

    @field_validator("depth_range")
    @classmethod
    def _ordered(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        """Validate that the depth range is non-negative and ascending."""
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
        align: Fits each image's depth to its truth before it is scored: by a "scale", a scale and a shift ("affine"),
            or those two in inverse depth ("inverse-affine").
        check: False skips the checks of values: for NaN, negative variance, bad sums, stray labels, probabilities
            given as logits, and depth that is not in metres.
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
        align: Alignment | None = None,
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
            "align": align,
        }
        domain, self._void = _domain(classes, depth_range, void)
        void_classes = [value for value in self._void if 0 <= value < len(domain.classes)]
        self._metrics = MetricCollection(domain, parse(Scoring, settings, "Scorer"), void_classes)
        self._recent = RecentImages()
        self._check, self._sync, self._void_is_given = check, sync, void is not None

    @torch.inference_mode()
    def update(
        self,
        prediction: Prediction | Sequence[Prediction] | None = None,
        *,
        probs: Maps = None,
        logits: Maps = None,
        labels: Maps = None,
        depth: Maps = None,
        depth_var: Maps = None,
        true_depth: Maps = None,
        ids: Iterable[object] | None = None,
        groups: Iterable[object] | None = None,
        entropy_epistemic: Maps = None,
        depth_var_epistemic: Maps = None,
        class_uncertainty: Maps = None,
        depth_uncertainty: Maps = None,
    ) -> None:
        """Count a batch on the device of its predictions. A batch that is refused adds nothing.

        Each task needs a prediction and a truth. Maps smaller than the truth are upsampled bilinearly. Wherever
        (B, H, W) is expected, (B, 1, H, W) serves too.

        Args:
            prediction: What a `Predictor` returned for an image, a batch or a list, in place of the maps below.
                The truth of a single image needs no batch axis.
            probs: float (B, C, H, W), summing to 1 over C; or (B, S, C, H, W) for S samples.
            logits: As `probs`, before the softmax.
            labels: integer (B, H, W), class indices from 0, or void.
            depth: float (B, H, W), metres; or (B, S, H, W) for S samples.
            depth_var: float, shaped as `depth`, square metres.
            true_depth: float (B, H, W), metres. Whatever is not finite, positive and in range is not scored.
            ids: B names or numbers. An image that comes again counts once; another under its id is refused.
            groups: B names or numbers, such as each frame's video. Intervals then resample groups, not images.
            entropy_epistemic: float (B, H, W), nats: the epistemic part, if the samples are already fused.
            depth_var_epistemic: float (B, H, W), square metres: the same for `depth_var`.
            class_uncertainty: float (B, H, W), a measure of your own that is higher where less certain.
            depth_uncertainty: The same for depth.
        """
        arguments = {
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
        given = {key: value for key, value in arguments.items() if value is not None}
        predictions = None if prediction is None else _batches(prediction)
        tensors = _arrays_to_score(given) if predictions is None else _truths_to_score(given, predictions)
        first = next(iter(tensors.values()))
        names = [new_id() for _ in range(len(first))] if ids is None else _names(ids, len(first), "ids")
        grouped = {} if groups is None else dict(zip(names, _names(groups, len(first), "groups"), strict=True))
        with torch.autocast(first.device.type, enabled=False):
            batches = self._checked(names, tensors, predictions)
            check_repeats(self._metrics, batches)
            for batch in batches:
                if ids is None or not self._is_shared():
                    self._metrics.add_batch(batch)
                    continue
                for image in batch.images():
                    self._recent.add(self._metrics, image, keep_at_least=len(names))
        self._metrics.groups |= grouped

    def compute(self, protocol: Protocol | None = None) -> dict[str, Any]:
        """Return the content of scores.json, under the scorer's protocol or the one given. More batches may follow.

        Input that only the run as a whole gives away, such as depth in millimetres, is refused here.
        Under torch.distributed every process must call it, and each gets the scores of all images.
        """
        return self._result(protocol).scores

    def flat(self) -> dict[str, float]:
        """Return the defined scores of `compute` as floats by names such as "segmentation/miou", for a logger."""
        return flat_scores(self.compute())

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> dict[str, Any]:
        """Write the scores and their report into a folder that `segdepth compare` reads, and return the scores.

        Under torch.distributed every process must call it, and only the first writes.
        """
        result = self._result(None)
        if not all(is_named(image) for rows in result.rows.values() for image in rows.ids):
            raise SegdepthError("Scorer.save needs an id for every image, to pair results by. Pass ids to update.")
        if not self._sync or is_first_process():
            EvaluationResult(result).save(folder, overwrite=overwrite)
        return result.scores

    def merge(self, other: "Scorer") -> None:
        """Add the images of a scorer with the same settings and other ids."""
        self._metrics.require_same_settings(other._metrics, "The other Scorer")
        self._metrics.absorb(other._metrics.snapshot(), "The other Scorer")
        self._metrics.groups |= other._metrics.groups

    def reset(self) -> None:
        """Forget every image."""
        self._metrics, self._recent = self._metrics.blank(), RecentImages()

    def _checked(
        self, ids: list[str], tensors: Mapping[str, Tensor], predictions: list[Prediction] | None
    ) -> list[ScoredBatch]:
        """Validate the arguments of `update`, and return one batch for an accelerator, or else one for each image."""
        sources = [f"Image {name!r}" if is_named(name) else f"Image {i} of the batch" for i, name in enumerate(ids)]
        is_one_batch = predictions is None or len(predictions) == 1
        if len(ids) > 1 and is_one_batch and not on_host(_device(predictions, tensors)):
            with suppress(SegdepthError):  # each image by itself then shows which is at fault
                return [self._checked_batch(ids, dict(tensors), predictions[0] if predictions else None, sources)]
        singles = [each[i : i + 1] for each in predictions or () for i in range(_shape(each)[0])]
        return [
            self._checked_batch(
                [name],
                {key: tensor[i : i + 1] for key, tensor in tensors.items()},
                singles[i] if singles else None,
                [sources[i]],
            )
            for i, name in enumerate(ids)
        ]

    def _checked_batch(
        self, ids: list[str], maps: dict[str, Tensor], prediction: Prediction | None, sources: list[str]
    ) -> ScoredBatch:
        """Check a batch's truth and prediction. Without a `prediction`, it is made from the other `maps`."""
        classes, source = len(self._metrics.domain.classes), sources[0]
        labels, true_depth = (maps.pop(key, None) for key in _TRUTHS)
        _, height, width = next(truth.shape for truth in (labels, true_depth) if truth is not None)
        check_pixels(height, width, source)
        if labels is not None and classes == 0:
            raise SegdepthError("This Scorer has no classes, but update got labels. Create it with classes=N.")
        if prediction is None:
            prediction = batch_from_arrays(maps, classes, (height, width), source, check=self._check)
        else:
            self._check_prediction(prediction, (height, width), labels is not None, source)
        if labels is not None:
            labels = class_indices(labels, classes, self._void, f"{source}: labels", self._check)
        if true_depth is not None:
            check_metres(true_depth, f"{source}: true_depth")
            # A float64 truth stays so, since rounding could carry a ratio across 1.25.
            true_depth = true_depth.to(torch.promote_types(true_depth.dtype, torch.float32))
        return ScoredBatch(ids, prediction, labels, true_depth, sources)

    def _check_prediction(self, prediction: Prediction, size: tuple[int, int], has_labels: bool, source: str) -> None:
        if (shape := _shape(prediction)[1:]) != size:
            raise SegdepthError(
                f"{source}: the prediction has the shape {shape}, and its truth {size}. Predict at the truth's size."
            )
        if has_labels and prediction.domain is not None:
            ours, theirs = self._metrics.domain, prediction.domain
            check_class_count((len(theirs.classes), *size), len(ours.classes), source)
            if mismatch := class_mismatch(theirs, "the prediction", ours, "the Scorer"):
                raise SegdepthError(
                    f"{mismatch}. Number the labels as the model does, and create the Scorer with "
                    "classes=predictor.domain.classes."
                )
        if self._check:
            check_finite(prediction, [source] * _shape(prediction)[0])

    def _is_shared(self) -> bool:
        return self._sync and is_distributed()

    def _result(self, protocol: Protocol | None) -> Result:
        """Pool the counts of all processes, run the plausibility checks, and compute the scores."""
        metrics = pool(self._metrics, self._recent) if self._sync else self._metrics
        if self._check:
            check_true_depth(metrics.states["depth"], metrics.depth_range)
        result = metrics.compute(protocol, check=self._check)
        if "segmentation" in result.rows and not self._void_is_given:
            check_labels(metrics.states["segmentation"], result.rows["segmentation"])
        return result


def _domain(classes: Any, depth_range: Any, void: Any) -> tuple[Domain, tuple[int, ...]]:
    """Return the domain and the void labels that the arguments of `Scorer` describe."""
    has_names = isinstance(classes, Iterable) and not isinstance(classes, str)
    names = list(classes) if has_names else []
    given = {"classes": len(names) if has_names else classes or 0, "names": names, "depth_range": depth_range}
    voids = () if void is None else [void] if isinstance(void, Integral) else void
    truth = parse(_TruthSettings, given | {"void": voids}, "Scorer")
    check_class_limit(truth.classes, "Scorer")
    if truth.classes == 1:
        raise SegdepthError(
            "With one class, every pixel would count as right. Create the Scorer with classes=2, for the background "
            f"(label 0) and the object (label 1). {TWO_CLASSES}"
        )
    domain = Domain("", truth.names or tuple(map(str, range(truth.classes))), depth_range=truth.depth_range)
    return domain, (_USUAL_VOID,) if void is None and truth.classes <= _USUAL_VOID else truth.void


def _batches(prediction: Prediction | Sequence[Prediction]) -> list[Prediction]:
    """Return a list of predictions that each have a batch axis."""
    prediction = [prediction] if isinstance(prediction, Prediction) else prediction
    if not isinstance(prediction, list | tuple) or not all(isinstance(each, Prediction) for each in prediction):
        raise SegdepthError(
            f"{_CALL} got a {type(prediction).__name__} where it takes a Prediction or a list of them. Pass a model's "
            "maps by name, as logits=, probs= or depth=."
        )
    return [each if len(_shape(each)) == 3 else each[None] for each in prediction]


def _device(predictions: list[Prediction] | None, tensors: Mapping[str, Tensor]) -> torch.device:
    """Return the device on which these predictions are scored."""
    maps = (*((predictions[0].entropy, predictions[0].depth) if predictions else ()), *tensors.values())
    return working_device(next(each.device for each in maps if each is not None))


def _shape(prediction: Prediction) -> tuple[int, ...]:
    """Return the shape of a prediction's maps, or (0,) if it has none."""
    maps = prediction.depth if prediction.labels is None else prediction.labels
    return (0,) if maps is None else tuple(maps.shape)


def _truths_to_score(given: Mapping[str, Any], predictions: list[Prediction]) -> dict[str, Tensor]:
    """Return the (B, H, W) truth of each task that the predictions have."""
    if others := [key for key in given if key not in _TRUTHS]:
        raise SegdepthError(f"{_CALL} got a Prediction and {others[0]}. Give either a Prediction or its maps.")
    predicted = {
        "labels": all(each.has_classes for each in predictions),
        "true_depth": all(each.depth is not None for each in predictions),
    }
    truths = {key: _tensor(value, key) for key, value in given.items() if predicted[key]}
    if not truths:
        raise SegdepthError(f"{_CALL} got no truth for what was predicted. Give labels= or true_depth=.")
    truths = _batched({key: truth[None] if truth.ndim == 2 else truth for key, truth in truths.items()})
    count, predicted_images = len(next(iter(truths.values()))), sum(_shape(each)[0] for each in predictions)
    if count != predicted_images:
        raise SegdepthError(f"{_CALL} got {predicted_images} predictions and the truth of {count}. Give one each.")
    return truths


def _arrays_to_score(given: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the arguments of each task that has a prediction and a truth, as tensors on a prediction's device."""
    check_keys(given, _CALL)
    keys: list[str] = []
    if "labels" in given and ("probs" in given or "logits" in given):
        keys += [*CLASS_KEYS, "labels"]
    if "true_depth" in given and "depth" in given:
        keys += [*DEPTH_KEYS, "true_depth"]
    if not keys:
        raise SegdepthError(
            f"{_CALL} got {', '.join(given) or 'no maps'}, which leaves nothing to score. "
            "Give probs or logits with labels, or depth with true_depth."
        )
    return _batched({key: _tensor(given[key], key) for key in keys if key in given})


def _tensor(value: Any, key: str) -> Tensor:
    """Convert the argument `key` of `update` to a detached tensor."""
    if isinstance(value, Tensor):
        return value.detach()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SegdepthError(f"{_CALL}: {key} is no tensor or array ({error}). Stack the batch into one.") from error
    return to_tensor(array, f"{_CALL}: {key}")


def _batched(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors on one device with the truths as (B, H, W), and refuse any that lacks the batch axis."""
    device = working_device(next(iter(tensors.values())).device)
    tensors = {key: each.squeeze(1) if key in _TRUTHS and each.ndim == 4 else each for key, each in tensors.items()}
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    truths = [key for key in _TRUTHS if key in shapes]
    for key in truths:
        if len(shapes[key]) != 3 or 0 in shapes[key][1:]:
            raise SegdepthError(f"{_CALL}: {key} has the shape {shapes[key]}. Expected (B, H, W), batch axis first.")
    for key, shape in shapes.items():
        axes = 3 if key in truths else 1
        if shape[:axes] != shapes[truths[0]][:axes]:
            remedy = "Give both truths at one size." if key in truths else "Put the same batch axis first in both."
            raise SegdepthError(f"{_CALL}: {key} has the shape {shape} and {truths[0]} {shapes[truths[0]]}. {remedy}")
    return {key: tensor.to(device) for key, tensor in tensors.items()}


def _names(given: Any, count: int, key: str) -> list[str]:
    """Return the argument `key` as one text for each image of the batch."""
    items = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        items = [items]
    names = [str(item.tolist() if isinstance(item, Tensor) else item) for item in items]
    if len(names) != count:
        raise SegdepthError(f"{_CALL}: {key} has {len(names)} entries, and the batch {count} images. Give one each.")
    return names
