"""Choosing and grouping the frames of a study's splits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from segdepth.core.errors import SegdepthError
from segdepth.data.dataset import ExampleFiles, ExampleSource, Split
from segdepth.data.listing import natural_key
from segdepth.data.splits import name_groups


def choose_frames(name: str, splits: Sequence[Split], patterns: Sequence[str]) -> Split:
    """Return one split of the frames whose ids match any glob pattern. If ids repeat, all become "split/id"."""
    by_name = {split.name: split for split in splits}
    frames = [(split.name, frame) for split in by_name.values() for frame in split.frames()]
    for pattern in patterns:
        if not any(fnmatchcase(frame.id, pattern) for _, frame in frames):
            raise SegdepthError(
                f"subsets.{name}.ids has {pattern!r}, which matches no frame of {', '.join(by_name)}. "
                f"They have ids such as {frames[0][1].id!r}. Correct the pattern; * stands for any text."
            )
    frames = [(split, frame) for split, frame in frames if any(fnmatchcase(frame.id, each) for each in patterns)]
    chosen = {frame.id: frame for _, frame in frames}
    if len(chosen) < len(frames):
        chosen = {f"{split}/{frame.id}": replace(frame, id=f"{split}/{frame.id}") for split, frame in frames}
    return replace(splits[0], name=name, ids=tuple(sorted(chosen, key=natural_key)), locate=chosen.__getitem__)


def every_nth_scene(split: Split, every: int) -> Split:
    """Thin a split by scenes, not frames: RainCityscapes has a dozen frames of a scene, and its clear split has one."""
    if every == 1:
        return split
    scenes = [files.original or files.id for files in split.frames()]
    kept = set(list(dict.fromkeys(scenes))[::every])
    return split.subset(index for index, scene in enumerate(scenes) if scene in kept)


def with_groups(split: Split, rule: int | str | None) -> Split:
    """Return the split with its frames grouped by the plan's data.groups, or as it is without that key."""
    if rule is None:
        return split
    try:
        groups = name_groups({frame.id: frame.original for frame in split.frames()}, rule)
    except SegdepthError as error:
        raise SegdepthError(f"data.{error}".replace("in dataset.toml", "in the plan")) from None
    return replace(split, locate=partial(_locate_with_group, split, groups))


def _locate_with_group(split: Split, groups: Mapping[str, str], id: str) -> ExampleSource:
    return replace(split.locate(id), group=groups[id])


def frames_in_both(first: Split, second: Split) -> int:
    """Return the number of image files that two splits share."""
    return len(_images(first) & _images(second))


def _images(split: Split) -> set[tuple[Path, str]]:
    return {(frame.image.path, frame.name) for frame in split.frames() if isinstance(frame, ExampleFiles)}
