"""Opening data as a dataset: by its dataset.toml, by recognising its layout, or as a sequence."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from segdepth.core.config import Settings
from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError
from segdepth.data.dataset import Dataset, Layout, Split
from segdepth.data.description import FORMAT, Description, JoinKeys, PathText
from segdepth.data.layouts import cityscapes, nyuv2, nyuv2_mat, tum
from segdepth.data.layouts.described import open_described
from segdepth.data.layouts.exports import assemble
from segdepth.data.layouts.sequence import Items, open_sequence
from segdepth.data.listing import require_file, subfolders
from segdepth.data.starter import starter_toml
from segdepth.storage.defaults import parse_stored
from segdepth.storage.files import check_format, read_toml

# The first that recognises a folder opens it.
LAYOUTS: tuple[Layout[Any], ...] = (
    cityscapes.LAYOUT,
    nyuv2_mat.LAYOUT,
    tum.LAYOUT,
    nyuv2.VAINF_LAYOUT,
    nyuv2.MTAN_LAYOUT,
    *assemble.LAYOUTS,
)
_TOML = "dataset.toml"
Data = str | os.PathLike[str] | Dataset | Split | Items  # what every `data` argument takes


class LayoutChoice(Settings):
    """The keys of a dataset.toml that names a known layout."""

    layout: str
    root: PathText = "."


def open_dataset(data: Data, *, domain: Domain | None = None) -> Dataset:
    """Open a dataset's folder, a TOML file of any name that describes one, a `Split`, or a sequence of dicts.

    Args:
        domain: The model's. It names the classes of a sequence, which has no names of its own.
    """
    if isinstance(data, Dataset):
        return data
    if isinstance(data, Split):
        return Dataset(Path(data.domain.name), data.domain, {data.name: lambda: data}, data.name, single=True)
    if not isinstance(data, str | os.PathLike):
        return open_sequence(data, domain)
    root = Path(data)
    if not root.exists():
        raise SegdepthError(f"The dataset {root} does not exist. Check the path.")
    toml = root if root.suffix.lower() == ".toml" and not root.is_dir() else root / _TOML
    if os.path.lexists(toml):
        return _open_toml(toml)
    dataset = _open_first(LAYOUTS, [root], {}, root)
    if dataset is None:
        raise _unrecognised_error(root)
    return dataset


def _open_toml(path: Path) -> Dataset:
    require_file(path)
    content = read_toml(path)
    check_format(content.pop("format", FORMAT), FORMAT, path)
    if "layout" not in content:
        return open_described(path.parent, parse_stored(Description, content, path))

    choice = parse_stored(
        LayoutChoice, {key: content.pop(key) for key in LayoutChoice.model_fields if key in content}, path
    )
    layouts = [layout for layout in LAYOUTS if layout.name == choice.layout.lower()]
    if not layouts:
        names = " or ".join(dict.fromkeys(repr(layout.name) for layout in LAYOUTS))
        raise SegdepthError(f"{path}: layout = {choice.layout!r} is unknown. Use {names}, or describe the files.")
    root = path.parent / os.path.expanduser(choice.root)  # noqa: PTH111 (Path.expanduser raises on ~unknown)
    found = os.path.exists(root) and any(layout.recognises(root) for layout in layouts)  # noqa: PTH110
    dataset = _open_first(layouts, [root, path.parent], content, path) if found else None
    if dataset is None:
        raise SegdepthError(f"{path}: {root} does not hold the layout {choice.layout!r}. Set root to where it is.")
    return dataset


def _open_first(
    layouts: Sequence[Layout[Any]], places: Sequence[Path], options: dict[str, Any], source: Path
) -> Dataset | None:
    for layout in layouts:
        if recognised := list(filter(layout.recognises, dict.fromkeys(places))):
            keys = parse_stored(layout.options, options, source)
            # The paths among these keys start from the dataset.toml's folder, which is the last place.
            return layout.open([recognised[0], places[-1]] if isinstance(keys, JoinKeys) else recognised, keys)
    return None


def _unrecognised_error(root: Path) -> SegdepthError:
    if not root.is_dir():
        return SegdepthError(f"{root} is a file. Name the dataset's folder, unpacked, or a TOML file for it.")
    if (root / f"{_TOML}.txt").exists():
        return SegdepthError(f"{root / _TOML}.txt has one ending too many. Rename it to {_TOML}.")
    nearby = next(filter(_is_dataset, [*subfolders(root)[:100], *islice(root.resolve().parents, 3)]), None)
    message = f"{root} has no {_TOML}, and is neither a known dataset nor a labelling tool's export."
    if nearby:
        message += f" Did you mean {nearby}?"
    if starter := starter_toml(root):
        return SegdepthError(f"{message} To use this folder, save this as {root / _TOML} and complete it:\n\n{starter}")
    return SegdepthError(f"{message} No images were found in it. Check the path, or describe the files in a {_TOML}.")


def _is_dataset(folder: Path) -> bool:
    try:
        return (folder / _TOML).exists() or any(layout.recognises(folder) for layout in LAYOUTS)
    except (OSError, SegdepthError):  # a neighbour that we may not read is no reason to hide the real message
        return False
