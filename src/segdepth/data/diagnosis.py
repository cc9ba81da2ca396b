"""Mistakes that no single file shows, found in the totals of a split."""

import math
from collections.abc import Iterator

from segdepth.data.summary import Summary

_FARTHEST_USUAL_MEDIAN = 500  # metres; aerial data says so with its depth_range
_TIMES_BEYOND_RANGE = 20
_STRAY_SHARE = 0.1
_CLOSE_UP = 2  # metres; a depth_range that ends here says that depths below 1 are meant
_SHOWN = 8


def depth_problem(summary: Summary, where: str) -> str | None:
    """Why the depth cannot be metres, if it cannot."""
    if summary.domain.depth_range is None or not summary.known_depths:
        return None
    near, far = summary.domain.depth_range
    values = (
        f"The depth of {where} runs from {summary.nearest:.4g} to {summary.farthest:.5g} m, "
        f"with a median of {summary.median_depth:.4g}."
    )
    limit = _FARTHEST_USUAL_MEDIAN if math.isinf(far) else far * _TIMES_BEYOND_RANGE
    if summary.valid_depths < summary.known_depths * _STRAY_SHARE:
        # A room in millimetres is not twenty times beyond a street's range.
        limit = min(limit, max(far, _FARTHEST_USUAL_MEDIAN))
    if summary.median_depth > limit:
        return (
            f"{values} It is probably in millimetres, declared as metres: set depth_unit = 0.001 in dataset.toml. "
            "If the scenes are really that far, say so with depth_range."
        )
    if summary.nearest < 1 and summary.farthest <= 1 and far > _CLOSE_UP:
        return (
            f"{values} It is probably inverse depth (disparity) or normalised depth, which cannot be used, or "
            "depth_unit is too small. If the scenes are really that close, set depth_range = [0, 1] in dataset.toml."
        )
    if not summary.valid_depths:
        return f"{values} None is inside depth_range = [{near:g}, {far:g}]. Correct that or depth_unit in dataset.toml."
    return None


def split_warnings(summary: Summary, where: str) -> Iterator[str]:
    """What is allowed, but more often a mistake than not."""
    counts, classes = summary.label_counts.tolist(), summary.domain.classes
    absent = [name for name, count in zip(classes, counts[1:], strict=True) if not count]
    if summary.with_labels and absent:
        more = f" and {len(absent) - _SHOWN} more" * (len(absent) > _SHOWN)
        cause = ""
        if len(classes) == 2 and counts[0] and counts[1]:
            cause = " If the masks are black and white, 255 was read as void: give it a class under [mapping]."
        elif absent == [classes[0]]:
            cause = " If the stored values count from 1, set first_label = 1."
        yield f"No pixel of {where} has the class {', '.join(absent[:_SHOWN])}{more}.{cause}"
    if summary.with_depth and not summary.known_depths:
        yield f"Every depth in {where} is 0, negative or not finite, which all mean unknown."
    if 0 < summary.valid_depths < summary.known_depths / 2:
        yield f"More than half of the known depth in {where} is outside depth_range, and will not be used."
