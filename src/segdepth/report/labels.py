"""The names of scores in reports and in the terminal. The command line imports this, so it must not import torch."""

from collections.abc import Mapping, Sequence
from typing import Any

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
    "silog_per_image": "SILog per image",
    "scale_ratio": "depth ÷ truth",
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
_ALIGNMENTS = {
    "scale": "a scale",
    "affine": "a scale and a shift",
    "inverse-affine": "a scale and a shift in inverse depth",
}
_NOTABLE_BIAS = 1.1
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


def depth_notes(depth: Mapping[str, Any] | None) -> list[str]:
    """Return a note for each use of the ground truth in predicting depth: alignment, and known points."""
    notes = []
    if how := (depth or {}).get("aligned"):
        notes.append(
            f"Depth was aligned to the truth of each image by {_ALIGNMENTS[how]}, so its metres are not tested."
        )
    if count := (depth or {}).get("known_points"):
        points = "1 known point" if count == 1 else f"{count:,} known points"
        notes.append(f"Depth was corrected with {points} from each frame's truth. Known points are not scored.")
    return notes


def scale_bias(depth: Mapping[str, Any] | None) -> str:
    """Return a sentence on depths that are too far or too near beyond the noise, or "" if they are not."""
    if not depth or not (ratio := depth.get("scale_ratio")) or depth.get("aligned"):
        return ""
    low, high = depth.get("intervals", {}).get("scale_ratio") or (ratio, ratio)
    if low <= 1 <= high or 1 / _NOTABLE_BIAS < ratio < _NOTABLE_BIAS:
        return ""
    return f"Depths are {ratio:.1f}× too far." if ratio > 1 else f"Depths are {1 / ratio:.1f}× too near."


def resampling_label(resampled: Mapping[str, Any]) -> str:
    """Return what the bootstrap draws, such as "10 blocks of consecutive frames"."""
    units = {"images": "images", "groups": "groups of frames", "blocks": "blocks of consecutive frames"}
    return f"{resampled['count']:,} {units[resampled['unit']]}"


def listing(words: Sequence[str]) -> str:
    """Join words as in "a, b and c"."""
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
