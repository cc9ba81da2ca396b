"""The earlier interface, until its callers have moved to `MetricCollection.pixel_errors`."""

from segdepth.core.domain import Domain
from segdepth.metrics.collection import MetricCollection
from segdepth.metrics.depth import fails_delta1  # noqa: F401


def class_basis(estimate, scoring):
    return MetricCollection(Domain(""), scoring)._basis("segmentation", estimate, "")


def depth_basis(estimate, scoring):
    return MetricCollection(Domain(""), scoring)._basis("depth", estimate, "")


def scored_window(size, scoring, source):
    return scoring.depth_window(size, source)


def count_classes(estimate, labels, classes, scoring, tally, judge, aside):
    scoring = scoring.model_copy(update={"class_uncertainty": tally.basis.measure})
    return None, MetricCollection(Domain("", ("",) * classes), scoring).pixel_errors("segmentation", estimate, labels)[
        0
    ]


def count_depth(estimate, truth, depths, scoring, tally, judge):
    scoring = scoring.model_copy(update={"depth_uncertainty": tally.basis.measure})
    return None, MetricCollection(Domain("", depth_range=depths), scoring).pixel_errors("depth", estimate, truth)[0]
