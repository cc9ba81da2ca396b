"""The few scores that are watched during training."""

from typing import Any

from segdepth.core.scene import VOID
from segdepth.data.dataset import Split
from segdepth.inference.cache import FeatureCache
from segdepth.inference.predictor import Predictor, predict_batch
from segdepth.metrics.scorer import Scorer
from segdepth.models.model import Model
from segdepth.models.network import Network
from segdepth.training.batches import TrainDataset
from segdepth.training.checkpoint import DivergedError

_SCORES = {"miou": "segmentation", "rmse": "depth", "delta1": "depth"}


def validate(network: Network, frames: Split, views: TrainDataset) -> dict[str, float | None]:
    """The network is used as its model will be. With several processes, each passes its share of the frames."""
    domain, recipe = views.domain, views.recipe
    predictor = Predictor(Model("", (network,), domain, recipe.input, recipe.samples))
    scorer = Scorer(
        classes=len(domain.classes) or None, depth_range=domain.depth_range, void=VOID, scores=list(_SCORES)
    )
    cache = FeatureCache(len(frames)) if recipe.augment.views else None
    for scene in frames:
        prediction = predict_batch(predictor, scene.image[None], cache)
        if not all(maps.isfinite().all() for maps in (prediction.entropy, prediction.depth_var) if maps is not None):
            raise DivergedError(f"The prediction for the validation frame {scene.id} is not finite.")
        given: dict[str, Any] = {}
        if domain.classes and scene.labels is not None:
            given |= {"probs": prediction.probs, "labels": scene.labels[None]}
        if domain.has_depth and scene.depth is not None:
            given |= {"depth": prediction.depth, "true_depth": scene.depth[None]}
        if given:
            scorer.update(**given, ids=[scene.id])
    scores = scorer.compute()
    return {name: (scores[task] or {}).get(name) for name, task in _SCORES.items()}
