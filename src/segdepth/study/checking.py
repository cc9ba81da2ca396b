"""The mistakes that would otherwise show after hours, or once for every job."""

import logging
from dataclasses import replace

from segdepth.core.domain import check_classes
from segdepth.study.study import Study
from segdepth.training.holdout import divide
from segdepth.training.start import ModelFactory

log = logging.getLogger(__name__)


def check_data(study: Study) -> None:
    """Opens every split, and says what the plan asks for that the data does not allow."""
    plan, matrix, train = study.plan, study.matrix, study.sources.train.split
    has = f"{train.domain.name} has only {train.domain.tasks}"
    if left_out := [kind for kind in plan.models if kind not in matrix.kinds]:
        log.warning("%s, so the study leaves out these models: %s.", has, ", ".join(left_out))
    if not matrix.simulates and (plan.fog.simulated or plan.rain.simulated):
        log.warning("%s, so the study leaves out simulated fog and rain, which are computed from the depth.", has)
    for condition in matrix.conditions():
        split = study.sources.test(condition).split
        if condition.folder and split.domain.classes and train.domain.classes:
            theirs = replace(split.domain, name=condition.folder)
            remedy = f"Set {condition.weather}.folder to a dataset with the same classes"
            check_classes(train.domain, f"{study.data}'s model", theirs, remedy, same_names=True)
        if split.name == train.name and not (condition.folder or condition.shift):
            log.warning("The models are trained on the split %r, so their scores on it are too good.", split.name)
    divide(train, study.recipe.holdout)


def check_weights(study: Study) -> None:
    """Fetches those that the models start from, and proves that they load. A compute node may be offline."""
    ModelFactory(study.recipe, study.sources.train.split.domain)
