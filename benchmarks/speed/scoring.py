"""The work of scoring frames of Cityscapes' shape, by torchmetrics and by `Scorer`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.classification import BinaryAUROC, BinaryCalibrationError, MulticlassJaccardIndex

from segdepth import Scorer

CLASSES, VOID, DEPTH_RANGE = 19, 255, (0.001, 100.0)
THREE = ("miou", "ece", "auroc")

Frame = dict[str, Tensor]


def workloads(
    device: torch.device, frames: int = 10, size: tuple[int, int] = (1024, 2048)
) -> dict[str, Callable[[], object]]:
    """Each one scores all frames afresh and returns the figures named in `THREE`.

    The AUROC of "every" ranks by entropy, which is the default and costs more. The other two rank by 1 − confidence.
    """
    generator = torch.Generator().manual_seed(0)
    made = [{key: maps.to(device) for key, maps in _frame(size, generator).items()} for _ in range(frames)]
    classes_only = [{key: frame[key] for key in ("probs", "labels")} for frame in made]
    return {
        "torchmetrics": partial(_torchmetrics, classes_only, device),
        "three": partial(_ours, classes_only, scores=THREE, class_uncertainty="confidence"),
        "every": partial(_ours, made),
    }


def _ours(frames: list[Frame], **settings: object) -> dict[str, float]:
    scorer = Scorer(CLASSES, DEPTH_RANGE, VOID, check=False, **settings)
    for index, frame in enumerate(frames):
        scorer.update(**frame, ids=[index])
    scores = scorer.compute()["segmentation"]
    return {name: scores[name] for name in THREE}


@torch.inference_mode()
def _torchmetrics(frames: list[Frame], device: torch.device) -> dict[str, float]:
    """At its best: the three share one pass over the probabilities and one removal of the void pixels.

    Its multiclass calibration error would repeat both, and sums in float32, which is wrong at this size.
    """
    miou = MulticlassJaccardIndex(CLASSES, validate_args=False).to(device)
    ece = BinaryCalibrationError(n_bins=15, validate_args=False).to(device)
    auroc = BinaryAUROC(validate_args=False).to(device)
    exact = torch.float32 if device.type == "mps" else torch.float64
    for frame in frames:
        valid = (frame["labels"].flatten() != VOID).nonzero()[:, 0]
        confidence, predicted, labels = (
            maps.flatten().index_select(0, valid) for maps in (*frame["probs"].max(1), frame["labels"])
        )
        right = predicted == labels
        miou.update(predicted, labels)
        ece.update(confidence.to(exact), right)
        auroc.update(1 - confidence, ~right)
    return {name: float(metric.compute()) for name, metric in zip(THREE, (miou, ece, auroc), strict=True)}


def _frame(size: tuple[int, int], generator: torch.Generator) -> Frame:
    """A batch of one, made of smooth random fields. The model errs at boundaries and is a little overconfident."""

    def field(channels: int, grain: int) -> Tensor:
        """Noise that varies over about `grain` pixels, at a quarter of the size, where a network answers."""
        coarse = torch.randn(1, channels, *(2 + side // grain for side in size), generator=generator)
        return F.interpolate(coarse, [-(-side // 4) for side in size], mode="bicubic")

    def full(maps: Tensor) -> Tensor:
        return F.interpolate(maps, size, mode="bilinear")

    evidence = field(CLASSES, 256) + 0.2 * field(CLASSES, 32) + torch.linspace(3, 0, CLASSES).view(-1, 1, 1)
    logits = 16 * evidence + 2.5 * field(CLASSES, 16) + field(CLASSES, 4)
    logits = 18 * ((logits - logits.amax(1, keepdim=True)) / 18).tanh()  # a network's logits span about this much
    labels = full(evidence).max(1).indices.masked_fill_(full(field(1, 128))[:, 0] > 1.05, VOID)

    log_truth, log_spread = 2.7 + 0.8 * field(1, 256), -2.3 + 0.5 * field(1, 32)
    log_depth = log_truth + log_spread.exp() * field(1, 8)
    truth, depth, variance = full(torch.cat([log_truth, log_depth, 2 * (log_depth + log_spread)], 1)).exp_().unbind(1)
    return {
        "probs": full(logits).softmax(1),
        "labels": labels,
        "depth": depth,
        "depth_var": variance,
        "true_depth": truth.masked_fill(full(field(1, 16))[:, 0] > 0.8, 0),
    }
