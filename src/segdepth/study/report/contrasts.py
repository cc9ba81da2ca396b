"""Differences that take more than two results."""

from dataclasses import replace

from segdepth.study.methods import DEEP_ENSEMBLE
from segdepth.study.plan import Kind
from segdepth.study.report.outcomes import Outcomes, Subject
from segdepth.study.report.readings import Reading

ALL_METHODS = "all methods"


def joint_against_single_task(outcomes: Outcomes, key: str) -> dict[str, Reading]:
    """The joint model's score minus that of the model for the score's task alone, by method and for `ALL_METHODS`."""
    kind: Kind = "depth" if key.startswith("depth") else "segmentation"
    if outcomes.matrix.main != "joint" or kind not in outcomes.matrix.kinds:
        return {}
    differences, repeats = {}, []
    for alone in outcomes.subjects(kind):
        joint = replace(outcomes.subject(alone.method.name), members=alone.size)
        if difference := outcomes.reading(joint, key) - outcomes.reading(alone, key):
            differences[alone.label] = difference
            # The deep ensemble holds the single model, so it is no independent repeat.
            repeats += [difference] * (alone.method.name != DEEP_ENSEMBLE)
    return differences | ({ALL_METHODS: Reading.pooled(repeats)} if repeats else {})


def change_in_weather(outcomes: Outcomes, subject: Subject, key: str) -> Reading:
    """A score in fog or rain minus the same on the same scenes in clear weather."""
    return outcomes.reading(subject, key) - outcomes.reading(outcomes.in_clear_weather(subject), key)
