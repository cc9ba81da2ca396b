"""One task on one frame as the viewer shows it: small maps, and the scorer's own counts at the full size."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.scene import Example
from segdepth.metrics.aside import BackgroundWorker
from segdepth.metrics.depth import count_depth, scored_window
from segdepth.metrics.estimate import Estimate
from segdepth.metrics.measures import class_basis, depth_basis
from segdepth.metrics.pixels import ordered, quantiles
from segdepth.metrics.segmentation import count_classes
from segdepth.metrics.settings import Scoring
from segdepth.metrics.tally import Basis, MetricState
from segdepth.metrics.verdicts import PixelErrors
from segdepth.report import layers
from segdepth.report.exhibits import STEPS, Layer, View
from segdepth.report.thumbnails import Size, pick, true_depth

_BARE = Scoring(scores=("pixel_accuracy", "delta1"))
_WITH_A_UNIT = ("total", "aleatoric", "epistemic")  # entropies of the classes, and variances of the depth


@torch.inference_mode()
def class_view(estimate: Estimate, scene: Example, domain: Domain, scoring: Scoring, size: Size) -> View:
    assert scene.labels is not None and estimate.probs is not None
    basis = class_basis(estimate, scoring)
    _, verdicts = count_classes(
        estimate, scene.labels, len(domain.classes), _BARE, _tally(basis), judge=True, aside=BackgroundWorker()
    )
    assert verdicts is not None
    top = torch.cat([strip.max(0).indices.cpu() for strip in estimate.probs()])
    truth, predicted = (pick(labels, size).long().numpy() for labels in (scene.labels, top))
    maps = layers.class_layers(truth, predicted, pick(verdicts.wrong, size).numpy(), domain)
    view = _counted("Classes", maps, verdicts, "have the right class")
    return _ranked(view, verdicts, size, "nats" if basis.measure in _WITH_A_UNIT else "")


@torch.inference_mode()
def depth_view(estimate: Estimate, scene: Example, domain: Domain, scoring: Scoring, size: Size) -> View:
    assert scene.depth is not None and estimate.depth is not None
    depth, measure, depths = estimate.depth, depth_basis(estimate, scoring).measure, domain.depth_range or ANY_DEPTH
    truth, window = torch.zeros_like(scene.depth), scored_window(scene.depth.shape, scoring, estimate.source)
    truth[window] = scene.depth[window]
    if measure is None:  # the scorer judges pixels only if they have an uncertainty
        estimate = replace(estimate, depth_uncertainty=torch.zeros_like(truth))
    _, verdicts = count_depth(estimate, truth, depths, _BARE, _tally(Basis(measure or "own")), judge=True)
    assert verdicts is not None
    small = true_depth(truth, depths, size), pick(depth, size).float().numpy(), pick(verdicts.wrong, size).numpy()
    view = _counted("Depth", layers.depth_layers(*small), verdicts, "are within a factor of 1.25")
    if measure is None:
        return view
    return _ranked(view, verdicts, size, "m" if measure in _WITH_A_UNIT else "", root=measure in _WITH_A_UNIT)


def _tally(basis: Basis) -> MetricState:
    tally = MetricState()
    tally.basis = basis
    return tally


def _counted(title: str, maps: list[Layer], verdicts: PixelErrors, right_means: str) -> View:
    pixels = int(verdicts.valid.count_nonzero())
    return View(title, maps, pixels, pixels - int(verdicts.wrong.count_nonzero()), [], [], right_means)


def _ranked(view: View, verdicts: PixelErrors, size: Size, unit: str, root: bool = False) -> View:
    """Adds the uncertainty. With `root`, a variance is shown as a deviation."""
    if not view.pixels:
        return view
    ascending = ordered(verdicts.uncertainty, verdicts.valid)
    cuts = quantiles(ascending, STEPS)
    kept, wrong = (_at_most(cuts, group) for group in (ascending, ordered(verdicts.uncertainty, verdicts.wrong)))
    reached = torch.searchsorted(cuts, pick(verdicts.uncertainty, size).contiguous()).clamp_(max=STEPS).numpy()
    uncertainty = layers.uncertainty_layer(reached, (cuts.sqrt() if root else cuts).numpy(), unit)
    return replace(view, layers=[*view.layers, uncertainty], kept=kept.tolist(), kept_right=(kept - wrong).tolist())


def _at_most(cuts: Tensor, ascending: Tensor) -> np.ndarray:
    return torch.searchsorted(ascending, cuts, right=True).numpy()
