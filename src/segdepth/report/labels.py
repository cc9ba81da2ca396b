"""What scores are called where people read them."""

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
TRIPLE = ("p_accurate_certain", "p_uncertain_inaccurate", "pavpu")  # the paper's three scores at a threshold
THRESHOLD_LABELS = {
    "p_accurate_certain": "p(acc|cer)",
    "p_uncertain_inaccurate": "p(unc|inacc)",
    "pavpu": "PAvPU",
    "p_certain": "share certain",
}
# Each score of a calibrated model: its label, and the relation to the key that holds its promise.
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
    return rule.replace("robust", "robust, f = ")


def listing(words: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
