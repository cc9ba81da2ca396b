"""The check of the data that every command passes, and its thorough form for `segdepth data check`."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from segdepth.core.domain import Domain
from segdepth.core.errors import SegdepthError, argument
from segdepth.core.example import Example
from segdepth.core.progress import track
from segdepth.data.dataset import Dataset, ExampleFiles, Split
from segdepth.data.layouts import Data, open_dataset
from segdepth.data.loader import read_ahead
from segdepth.data.splits import find_copies
from segdepth.data.summary import Summary

log = logging.getLogger(__name__)

_SAMPLED_FRAMES, _SAMPLED_DEPTH_MAPS = 16, 256  # the second if the first leaves the depth in doubt
_FARTHEST_USUAL_MEDIAN = 500  # metres; aerial data says so with its depth_range
_TIMES_BEYOND_RANGE = 20
_CLOSE_UP = 2  # metres; a depth_range that ends here says that depths below 1 are meant
_SHEET_EXAMPLES, _SHEET_SIDE = 8, 1024
_SHOWN_CLASSES, _SHOWN_OF_A_KIND = 8, 10


@dataclass
class Findings:
    """The result of `full_check`.

    Attributes:
        summaries: By split, over the frames that could be read.
        problems: What would stop training or scoring.
        examples: A few from all over the dataset, for a contact sheet. Large ones are subsampled.
    """

    summaries: dict[str, Summary] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)


def open_split(data: Data, split: str | None = None, *, domain: Domain | None = None) -> Split:
    """Open one split and check it. Raise one error with all the problems, and log what is unusual but harmless.

    It looks for every file, reads a few frames, and reads on only where those leave a doubt. A `Split` is returned
    as it is, since it has been here before.

    Args:
        domain: The model's. It names the classes of a sequence, which has no names of its own.
    """
    if isinstance(data, Split):
        return data
    dataset = open_dataset(data, domain=domain)
    opened = dataset.split(split)
    summary, sampled = Summary(opened.domain), _evenly_spaced(len(opened), _SAMPLED_FRAMES)
    problems: list[str] = []
    for index, frame in enumerate(opened.frames()):
        example, found = frame.inspect() if index in sampled else (None, list(frame.missing()))
        problems += found
        if example is not None:
            summary.add(example)
    if not problems:
        try:
            _read_more_labels(dataset, opened.subset(sorted(set(range(len(opened))) - sampled)), summary)
            more = _evenly_spaced(len(opened), _SAMPLED_DEPTH_MAPS) - sampled
            _read_more_depth(opened.subset(sorted(more)), summary)
        except SegdepthError as error:
            problems.append(str(error))
    if not problems:
        problems += _judge(dataset, opened, summary)
        problems += _judge_overlap(dataset, opened.name, _files_also_in_train(dataset, opened))
    if problems:
        raise refusal(dataset, problems)
    return opened


def full_check(dataset: Dataset, split_names: Sequence[str]) -> Findings:
    """Read every file of those splits, and apply the same rules as `open_split`. Warnings are logged."""
    findings = Findings()
    pictured = {split_names[index] for index in _evenly_spaced(len(split_names), _SHEET_EXAMPLES)}
    train_digests: set[str] = set()
    for name in sorted(split_names, key=lambda name: name != "train"):
        try:
            split = dataset.split(name)
        except SegdepthError as error:
            findings.problems.append(str(error))
            continue
        digests = _read_everything(split, findings, _SHEET_EXAMPLES // len(pictured) if name in pictured else 0)
        findings.problems += _judge(dataset, split, findings.summaries[name])
        # With the pixels at hand, a copy is also found if it was saved in another format.
        shared = [id for id, digest in digests.items() if digest in train_digests]
        findings.problems += _judge_overlap(dataset, name, shared or _files_also_in_train(dataset, split))
        if name == "train":
            train_digests = set(digests.values())
    if dataset.default_split not in dataset.splits:
        log.warning(f"There is no split called {dataset.default_split}, so scoring will need {argument('split')}.")
    # Fog and rain share the truth of their clear frames, and with it its problems.
    findings.problems = list(dict.fromkeys(findings.problems))
    return findings


def refusal(dataset: Dataset, problems: Iterable[str]) -> SegdepthError:
    """Return one error that lists the problems. Only the first few with the same remedy are shown."""
    by_remedy = defaultdict(list)
    for problem in problems:
        by_remedy[problem.rpartition(". ")[2]].append(problem)
    lines = []
    for alike in by_remedy.values():
        lines += [f"- {problem}" for problem in alike[:_SHOWN_OF_A_KIND]]
        if len(alike) > _SHOWN_OF_A_KIND:
            lines.append(f"  ... and {len(alike) - _SHOWN_OF_A_KIND} more like these.")
    count = sum(map(len, by_remedy.values()))
    heading = f"{dataset.root} has 1 problem:" if count == 1 else f"{dataset.root} has {count} problems:"
    return SegdepthError("\n".join([heading, *lines]))


def _judge(dataset: Dataset, split: Split, summary: Summary) -> list[str]:
    """Return the problems that a split's summary shows. If there are none, log any warnings."""
    where = f"the split {split.name}"
    found = (_label_problem(dataset, split, summary), _depth_problem(dataset, split, summary))
    if problems := [problem for problem in found if problem]:
        return problems
    if summary.with_labels and (absent := summary.absent_classes):
        more = f" and {len(absent) - _SHOWN_CLASSES} more" if len(absent) > _SHOWN_CLASSES else ""
        log.warning(f"No pixel of {where} has the class {', '.join(absent[:_SHOWN_CLASSES])}{more}.")
    if summary.with_depth and not summary.known_depths:
        log.warning(f"Every depth that was read of {where} is unknown: 0, negative, not finite or a marker.")
    if summary.share_outside_range > 0.5:
        log.warning(f"{summary.share_outside_range:.0%} of the depth of {where} is outside depth_range, and not used.")
    return []


def _label_problem(dataset: Dataset, split: Split, summary: Summary) -> str | None:
    classes, absent = split.domain.classes, summary.absent_classes
    if len(classes) == 1:
        return (
            f"The only class is {classes[0]}, so no prediction could be wrong. Name the background too, as in "
            f'classes = ["background", "{classes[0]}"], and for black and white masks add '
            f'mapping = {{ 0 = "background", 255 = "{classes[0]}" }}. To use depth alone, remove labels.'
        )
    if "void" in dataset.unconfirmed and summary.looks_black_and_white:
        return (
            f"The masks of the split {split.name} seem to be black and white, or cut out on a transparent ground. "
            "By default 255 and transparent pixels are void, which would leave a class out. If they are a class, say "
            f'so in dataset.toml, as in mapping = {{ 0 = "{classes[0]}", 255 = "{classes[1]}" }} or '
            f'transparent = "{classes[0]}". If they are void, confirm it with void = [255].'
        )
    only_first_is_absent = len(classes) > 1 and absent == [classes[0]]
    if "first_label" in dataset.unconfirmed and only_first_is_absent and not _first_class_elsewhere(dataset, split):
        return (
            f"Every class occurs except the first, {classes[0]}, so the stored values may count from 1. "
            "Set first_label = 1 in dataset.toml if they do, and first_label = 0 if they do not. "
            f'If that class is transparent in the masks, set transparent = "{classes[0]}".'
        )
    return None


def _depth_problem(dataset: Dataset, split: Split, summary: Summary) -> str | None:
    if split.domain.depth_range is None or not summary.known_depths:
        return None
    near, far = split.domain.depth_range
    values = (
        f"In {summary.with_depth} frames of the split {split.name}, depth runs from {summary.nearest:.4g} to "
        f"{summary.farthest:.5g} m, with a median of {summary.median_depth:.4g}."
    )
    place = "in each example" if split.in_memory else "in dataset.toml"
    if _is_too_far(summary, far):
        remedy = "divide it by 1000" if split.in_memory else "set depth_unit = 0.001 in dataset.toml"
        return (
            f"{values} It is probably in millimetres, declared as metres: {remedy}. "
            f"If the scenes are really that far, say so with depth_range {place}."
        )
    if _is_too_near(summary, far):
        cause = "it is not in metres" if split.in_memory else "depth_unit is too small"
        return (
            f"{values} It is probably inverse depth (disparity) or normalised depth, which cannot be used, or {cause}. "
            f"If the scenes are really that close, set depth_range = [0, {min(1, 2 * summary.farthest):.2g}] {place}."
        )
    if not summary.valid_depths:
        return f"{values} None is inside depth_range = [{near:g}, {far:g}]. Correct that {place}, or the depth's unit."
    if summary.share_outside_range > 0.5 and "depth_outside_range" in dataset.unconfirmed:
        return (
            f"{values} {summary.share_outside_range:.0%} of it is outside depth_range = [{near:g}, {far:g}] and would "
            f"be dropped, so depth_unit is probably too {'small' if summary.median_depth < near else 'large'}. "
            "Correct depth_unit or depth_range in dataset.toml. "
            'If both are right, add accept = ["depth_outside_range"].'
        )
    return None


def _is_too_far(summary: Summary, far: float) -> bool:
    limit = _FARTHEST_USUAL_MEDIAN if math.isinf(far) else far * _TIMES_BEYOND_RANGE
    if summary.share_outside_range > 0.9:  # a room in millimetres is not twenty times beyond a street's range
        limit = min(limit, max(far, _FARTHEST_USUAL_MEDIAN))
    return summary.median_depth > limit


def _is_too_near(summary: Summary, far: float) -> bool:
    if far <= _CLOSE_UP:
        return summary.farthest < far / 100
    return summary.nearest < 1 and summary.farthest <= 1


def _judge_overlap(dataset: Dataset, name: str, shared: Sequence[str]) -> list[str]:
    if not shared or not _must_differ_from_train(dataset, name):
        return []
    return [
        f"{len(shared)} image(s) of the split {name}, such as {shared[0]}, are also in train, which flatters the "
        'scores. Remove them from one of the two. If this is meant, add accept = ["shared_images"] to dataset.toml.'
    ]


def _must_differ_from_train(dataset: Dataset, name: str) -> bool:
    # A split such as trainval says by its name that it holds training frames.
    return "shared_images" in dataset.unconfirmed and "train" in dataset.splits and "train" not in name.lower()


def _files_also_in_train(dataset: Dataset, split: Split) -> list[str]:
    """Return the ids whose image file is also in the split train, under any name."""
    if not _must_differ_from_train(dataset, split.name):
        return []
    with suppress(SegdepthError):  # a fault in train is reported to those who use train
        files = {
            (each is split, frame.id): frame.image.path
            for each in (dataset.split("train"), split)
            for frame in each.frames()
            if isinstance(frame, ExampleFiles)
        }
        groups = [group for group in find_copies(files) if not all(in_split for in_split, _ in group)]
        shared = [[id for in_split, id in group if in_split] for group in groups]
        return [id for ids in shared if not _is_blank(split.locate(ids[0]).read("image")) for id in ids]
    return []


def _is_blank(image: Tensor | None) -> bool:
    """Return whether an image has a single colour. Two such images are equal without being copies."""
    return image is not None and torch.equal(image, image[:1, :1].expand_as(image))


def _read_more_labels(dataset: Dataset, rest: Split, summary: Summary) -> None:
    """Add masks to `summary` until no further one could change the result of the check."""
    doubts_void = "void" in dataset.unconfirmed and len(rest.domain.classes) <= 2

    def settled() -> bool:
        return not summary.absent_classes and (summary.void_beside_class or not doubts_void)

    if rest.domain.classes and rest and not settled():
        masks = read_ahead(lambda frame: frame.read("labels"), rest.frames())
        for labels in track(masks, "Checking the labels", len(rest)):
            summary.add_labels(labels)
            if settled():
                break


def _read_more_depth(rest: Split, summary: Summary) -> None:
    """Add depth maps to `summary` if those in it are implausible, or nearly so."""
    if rest.domain.depth_range is None or not rest:
        return
    far = rest.domain.depth_range[1]
    plausible = summary.valid_depths and not _is_too_far(summary, far) and not _is_too_near(summary, far)
    if not plausible or summary.share_outside_range > 0.25:
        maps = read_ahead(lambda frame: frame.read("depth"), rest.frames())
        for depth in track(maps, "Checking the depth", len(rest)):
            summary.add_depth(depth)


def _first_class_elsewhere(dataset: Dataset, split: Split) -> bool:
    for name in dataset.splits:
        with suppress(SegdepthError):
            frames = dataset.split(name).frames() if name != split.name else ()
            masks = read_ahead(lambda frame: frame.read("labels"), frames)
            if any(labels is not None and (labels == 0).any() for labels in masks):
                return True
    return False


def _read_everything(split: Split, findings: Findings, examples: int) -> dict[str, str]:
    """Add a split's summary, broken files and examples to `findings`. Return the digest of each image by its id."""
    summary = findings.summaries[split.name] = Summary(split.domain, len(set(split.groups)) if split.groups else None)
    chosen, digests, wanted = _evenly_spaced(len(split), examples), {}, False
    inspected = read_ahead(lambda frame: frame.inspect(), split.frames())
    for index, (example, problems) in enumerate(track(inspected, f"Reading {split.name}", len(split))):
        findings.problems += problems
        wanted |= index in chosen  # the next readable frame stands in for a broken one
        if example is not None:
            summary.add(example)
            if not _is_blank(example.image):
                digests[example.id] = example.digest()
            if wanted:
                findings.examples.append(_thumbnail(example, split.name))
                wanted = False
    return digests


def _evenly_spaced(total: int, count: int) -> set[int]:
    return {(2 * index + 1) * total // (2 * count) for index in range(count)}


def _thumbnail(example: Example, split_name: str) -> Example:
    """Return a subsampled copy of an example for the contact sheet."""
    step = math.ceil(max(example.image.shape[:2]) / _SHEET_SIDE)
    labels, depth = (None if each is None else each[::step, ::step].clone() for each in (example.labels, example.depth))
    return Example(f"{split_name}: {example.id}", example.image[::step, ::step].clone(), labels, depth)
