"""Reading a dataset to find all that is wrong with it at once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segdepth.core.errors import SegdepthError
from segdepth.core.progress import track
from segdepth.core.scene import Example, image_digest
from segdepth.data.dataset import Dataset, Split
from segdepth.data.diagnosis import depth_problem, split_warnings
from segdepth.data.layouts import open_dataset
from segdepth.data.summary import Summary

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


def open_split(root: Path, name: str | None = None) -> Split:
    """One split of the dataset at `root`, once it has passed the quick check."""
    dataset = open_dataset(root)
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
