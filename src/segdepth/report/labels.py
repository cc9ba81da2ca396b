"""The names of scores in reports and in the terminal. The command line imports this, so it must not import torch."""

from collections.abc import Sequence

TASK_LABELS = {"segmentation": "Classes", "depth": "Depth", "joint": "Both tasks"}
LABELS = {
    "miou": "mIoU",
    "pixel_accuracy": "pixel accuracy",
    "ece": "ECE",
    "ace": "ACE",
    "smece": "smooth ECE",
    "brier": "Brier",
    "rmse": "RMSE (m)",
    "rmse_per_image": "RMSE per image (m)",
    "abs_rel": "AbsRel",
    "rmse_log": "RMSE log",
    "silog": "SILog",
    "delta1": "δ1",
    "delta2": "δ2",
    "delta3": "δ3",
    "nll": "NLL",
    "calibration_error": "coverage error",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "aurc": "AURC",
    "ause": "AUSE (m)",
}
PAPER_THRESHOLD_SCORES = ("p_accurate_certain", "p_uncertain_inaccurate", "pavpu")
THRESHOLD_LABELS = {
    "p_accurate_certain": "p(acc|cer)",
    "p_uncertain_inaccurate": "p(unc|inacc)",
    "pavpu": "PAvPU",
    "p_certain": "share certain",
}
# For each score of a calibrated model: its label, its relation to its target, and the key that holds the target.
COVERAGE_LABELS = {
    "coverage_per_image": ("coverage, mean over images", "≥", "level"),
    "coverage": ("coverage, pooled", "", ""),
    "set_size": ("classes in a set", "", ""),
    "interval_width": ("width of an interval (m)", "", ""),
    "risk": ("wrong among the trusted", "≤", "target_risk"),
    "kept": ("share trusted", "", ""),
}
ARROWS = {"higher": " ↑", "lower": " ↓", None: ""}


def rule_label(rule: str) -> str:
    """Return the label of a threshold rule, such as "robust, f = 1"."""
    return rule.replace("robust", "robust, f = ")


def score_label(key: str) -> str:
    """Return the label of the score at `key` in scores.json, such as "RMSE (m)" for "depth/rmse"."""
    return (LABELS | THRESHOLD_LABELS)[key.rpartition("/")[2]]


def score_name(key: str) -> str:
    """Return a name that also says the task and the threshold rule, such as "depth PAvPU (median)"."""
    task, *steps = key.split("/")
    name = score_label(key).removesuffix(" (m)")
    if name not in ("mIoU", "pixel accuracy"):
        name = f"{'depth' if task == 'depth' else 'class'} {name}"
    if steps[0] == "thresholds":
        name += f" ({rule_label(steps[1])})"
    return name


def listing(words: Sequence[str]) -> str:
    """Join words as in "a, b and c"."""
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
