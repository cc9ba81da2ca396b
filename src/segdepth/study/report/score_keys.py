"""The scores that a study's tables and checks use, by their places in scores.json."""

from segdepth.metrics.settings import TASKS
from segdepth.report.labels import TRIPLE
from segdepth.study.plan import Kind

RULES = ("mean", "median", "robust1", "robust2")
KIND_LABELS: dict[Kind, str] = {"segmentation": "Classes alone", "depth": "Depth alone", "joint": "Both tasks"}


def triple(task: str, rule: str = "mean") -> tuple[str, ...]:
    return tuple(f"{task}/thresholds/{rule}/{name}" for name in TRIPLE)


ECE = "segmentation/ece"
ACCURACY = ("segmentation/miou", "depth/rmse")
# How well a task's uncertainty finds its errors: the paper's three scores, and one that needs no threshold.
FINDING = {task: (*triple(task), f"{task}/auroc") for task in TASKS}
UNCERTAINTY = (ECE, *FINDING["segmentation"], *FINDING["depth"])
AS_IN_THE_PAPER = ("segmentation/miou", ECE, *triple("segmentation"), "depth/rmse", *triple("depth"))
FURTHER = (
    *(f"segmentation/{name}" for name in ("pixel_accuracy", "nll", "brier", "auroc")),
    *(f"depth/{name}" for name in ("abs_rel", "delta1", "nll", "auroc", "ause")),
)
