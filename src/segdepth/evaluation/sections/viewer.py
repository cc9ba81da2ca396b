"""The viewer, within a size that suits one file."""

from collections.abc import Mapping, Sequence

from segdepth.report.blocks import Block, Viewer
from segdepth.report.exhibits import ViewerExample

_BUDGET = 3_000_000  # bytes, before they are encoded as text
_ABOUT = (
    "A typical frame has the median pixel accuracy or RMSE. The slider hides each map's least certain pixels, and its "
    "figures are counted at the frame's full size. Point at a picture to read its values. Hatched pixels have no truth."
)


def viewer(exhibits: Mapping[str, Sequence[ViewerExample]]) -> list[Block]:
    """Each result keeps its first exhibit, and as many more as fit."""
    count = max(map(len, exhibits.values()), default=0)
    while count > 1 and sum(_size(exhibit) for each in exhibits.values() for exhibit in each[:count]) > _BUDGET:
        count -= 1
    return [_ABOUT, Viewer({name: each[:count] for name, each in exhibits.items() if each})] if count else []


def _size(exhibit: ViewerExample) -> int:
    return len(exhibit.photo) + sum(len(layer.pixels) for view in exhibit.views for layer in view.layers)
