"""Checking a dataset for broken files and implausible ground truth."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from segdepth.core.domain import ANY_DEPTH, Domain
from segdepth.core.errors import SegdepthError
from segdepth.core.example import VOID, Example, image_digest, valid_depth
from segdepth.core.progress import track
from segdepth.data.dataset import Dataset, Split
from segdepth.data.layouts import Data, open_dataset

# Depths are counted in bins 0.2 % wide, from a micrometre to a million kilometres.
_BINS_PER_DECADE, _FIRST_DECADE, _DECADES = 1000, -6, 15
_BINS = _BINS_PER_DECADE * _DECADES


@dataclass
class Summary:
    """
    Attributes:
        sizes: The (height, width) of the smallest and of the largest image; empty before the first.
        label_counts: int64 (1 + C,): void pixels, then those of each class.
        nearest, farthest: Metres, over every known depth, whether or not it is inside the domain's range.
        valid_depths: Pixels whose depth is inside that range, out of `depth_pixels`.
    """

    domain: Domain
    frames: int = 0
    with_labels: int = 0
    with_depth: int = 0
    sizes: tuple[tuple[int, int], ...] = ()
    nearest: float = math.inf
    farthest: float = 0.0
    valid_depths: int = 0
    depth_pixels: int = 0
    label_counts: Tensor = field(init=False)
    _depth_counts: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.label_counts = torch.zeros(1 + len(self.domain.classes), dtype=torch.int64)
        self._depth_counts = torch.zeros(_BINS, dtype=torch.int64)

    def add(self, scene: Example) -> None:
        self.frames += 1
        sizes = sorted([*self.sizes, (scene.image.shape[0], scene.image.shape[1])], key=lambda s: (s[0] * s[1], s))
        self.sizes = (sizes[0], sizes[-1])
        if scene.labels is not None:
            self.with_labels += 1
            self.label_counts += torch.bincount(scene.labels.flatten() - VOID, minlength=len(self.label_counts))
        if scene.depth is not None:
            self._add_depth(scene.depth)

    @property
    def known_depths(self) -> int:
        return int(self._depth_counts.sum())

    @property
    def median_depth(self) -> float:
        """Metres, to about 0.1 %, over every known depth. There must be one."""
        middle = int(torch.searchsorted(self._depth_counts.cumsum(0), (self.known_depths + 1) // 2))
        return min(max(10 ** ((middle + 0.5) / _BINS_PER_DECADE + _FIRST_DECADE), self.nearest), self.farthest)

    def _add_depth(self, depth: Tensor) -> None:
        self.with_depth += 1
        self.depth_pixels += depth.numel()
        known = torch.from_numpy(depth.numpy()[depth.numpy() > 0])  # several times faster than torch's masking
        if len(known):
            self.valid_depths += int(valid_depth(known, self.domain.depth_range or ANY_DEPTH).count_nonzero())
            self.nearest, self.farthest = min(self.nearest, float(known.min())), max(self.farthest, float(known.max()))
            bins = known.log10_().sub_(_FIRST_DECADE).mul_(_BINS_PER_DECADE).clamp_(0, _BINS - 1).short()
            self._depth_counts += torch.bincount(bins, minlength=_BINS)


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


_QUICK_FRAMES = 16
_EXAMPLES = 8
_EXAMPLE_SIDE = 1024
_SHOWN_OF_A_KIND = 10


@dataclass
class Findings:
    """
    Attributes:
        summaries: By split, over the frames that could be read.
        problems: What would stop training or scoring.
        warnings: What is allowed, but doubtful.
        examples: A few scenes from all over the dataset, for a contact sheet; large ones are thinned out.
    """

    summaries: dict[str, Summary] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)


def open_split(data: Data, split: str | None = None, *, domain: Domain | None = None) -> Split:
    if isinstance(data, Split):
        return data
    dataset, name = open_dataset(data, domain=domain), split
    quick_check(dataset, name)
    return dataset.split(name)


def quick_check(dataset: Dataset, split_name: str | None = None) -> None:
    """Looks for every file of a split and reads a few frames. Raises one error with all the problems."""
    split, summary = dataset.split(split_name), Summary(dataset.domain)
    chosen, problems = _spread(len(split), _QUICK_FRAMES), []
    for index, frame in enumerate(split.frames()):
        scene, found = frame.inspect() if index in chosen else (None, list(frame.missing()))
        problems += found
        if scene is not None:
            summary.add(scene)
    if problem := depth_problem(summary, f"{summary.with_depth} frames of {split.name} in {dataset.root}"):
        problems.append(problem)
    if problems:
        raise refusal(dataset, problems)


def full_check(dataset: Dataset, split_names: Sequence[str]) -> Findings:
    """Reads every file of those splits."""
    findings, digests = Findings(), {}
    pictured = {split_names[index] for index in _spread(len(split_names), _EXAMPLES)}
    for name in split_names:
        try:
            split = dataset.split(name)
        except SegdepthError as error:
            findings.problems.append(str(error))
            continue
        digests[name] = _check_split(split, findings, _EXAMPLES // len(pictured) if name in pictured else 0)
    scored = dataset.default_split
    if shared := [id for digest, id in digests.get(scored, {}).items() if digest in digests.get("train", {})]:
        findings.warnings.append(
            f"{len(shared)} image(s) of {scored}, such as {shared[0]}, are also in train, which flatters the scores."
        )
    if scored not in dataset.splits:
        findings.warnings.append(f"There is no split called {scored}, so scoring will need --split.")
    # Fog and rain share the truth of their clear frames, and with it its problems.
    findings.problems = list(dict.fromkeys(findings.problems))
    return findings


def refusal(dataset: Dataset, problems: Iterable[str]) -> SegdepthError:
    """One error for many problems. A flood of one kind, known by its remedy, is cut short so that it hides no other."""
    kinds = defaultdict(list)
    for problem in problems:
        kinds[problem.rpartition(". ")[2]].append(problem)
    lines = []
    for kind in kinds.values():
        lines += [f"- {problem}" for problem in kind[:_SHOWN_OF_A_KIND]]
        if len(kind) > _SHOWN_OF_A_KIND:
            lines.append(f"  ... and {len(kind) - _SHOWN_OF_A_KIND} more like these.")
    count = sum(map(len, kinds.values()))
    return SegdepthError("\n".join([f"{dataset.root} has {count} problem{'s' * (count > 1)}:", *lines]))


def _check_split(split: Split, findings: Findings, examples: int) -> dict[str, str]:
    """Adds to `findings`, and returns the ids by their images' digests."""
    summary = findings.summaries[split.name] = Summary(split.domain)
    chosen, digests, wanted = _spread(len(split), examples), {}, False
    for index, id in enumerate(track(split.ids, f"Reading {split.name}")):
        scene, problems = split.locate(id).inspect()
        findings.problems += problems
        wanted |= index in chosen  # the next readable frame stands in for a broken one
        if scene is not None:
            summary.add(scene)
            digests[image_digest(scene.image)] = id
            if wanted:
                findings.examples.append(_example(scene, split.name))
                wanted = False
    if problem := depth_problem(summary, f"the split {split.name}"):
        findings.problems.append(problem)
    findings.warnings += split_warnings(summary, f"the split {split.name}")
    return digests


def _spread(total: int, count: int) -> set[int]:
    return {(2 * index + 1) * total // (2 * count) for index in range(count)}


def _example(scene: Example, split_name: str) -> Example:
    step = -(-max(scene.image.shape[:2]) // _EXAMPLE_SIDE)
    labels, depth = (None if truth is None else truth[::step, ::step].clone() for truth in (scene.labels, scene.depth))
    return Example(f"{split_name}: {scene.id}", scene.image[::step, ::step].clone(), labels, depth)
