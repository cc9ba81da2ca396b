"""The uncertainty methods that a study compares. Jobs, tables and figures follow from `methods_of`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from segdepth.inference.inputs import Inputs
from segdepth.inference.predictor import Predictor, models_of
from segdepth.inference.samplers import Sampler
from segdepth.study.plan import Methods

SINGLE, SUB_ENSEMBLE, DEEP_ENSEMBLE, STUDENT = "single", "sub-ensemble", "deep-ensemble", "student"


@dataclass(frozen=True)
class Method:
    """
    Attributes:
        name: For folders. Results are kept under it, so a method that comes to answer differently needs another.
        label: For people.
        rate, samples: Of MC dropout.
        changes: Any others to the recipe of its models, each as after --set.
        sampler: Makes its own sampler from that of its models. It must be a class or function of a module.
    """

    name: str
    label: str
    rate: float = 0
    samples: int | None = None
    heads: int = 1
    members: int = 1
    changes: tuple[str, ...] = ()
    sampler: Callable[[Sampler], Sampler] | None = None

    @property
    def has_own_models(self) -> bool:
        """Otherwise it takes the members of the deep ensemble, from the first on."""
        return bool(self.rate or self.heads > 1 or self.changes or self.name == STUDENT)

    def applied_to(self, predictor: Predictor) -> Predictor:
        """With the method's own sampler, if it has one."""
        return _Resampling(predictor, self.sampler) if self.sampler else predictor


class _Resampling(Predictor):
    def __init__(self, plain: Predictor, wrap: Callable[[Sampler], Sampler]) -> None:
        super().__init__(*models_of(plain))
        self._wrap = wrap

    def _sampler(self, inputs: Inputs) -> Sampler:
        return self._wrap(super()._sampler(inputs))


def methods_of(asked: Methods, is_main: bool) -> Iterator[Method]:
    """In the order of the report's rows, for the main model or for one with a single task."""
    yield Method(SINGLE, "single pass")
    for rate in asked.mc_dropout:
        yield Method(f"mc-dropout-{100 * rate:g}", f"MC dropout {100 * rate:g} %", rate, asked.samples)
    if asked.heads:
        yield Method(SUB_ENSEMBLE, "sub-ensemble", heads=asked.heads)
    if asked.members:
        yield Method(DEEP_ENSEMBLE, "deep ensemble", members=asked.members if is_main else single_task_members(asked))
    if asked.student and is_main:
        yield Method(STUDENT, "student")


def single_task_members(asked: Methods) -> int:
    return asked.single_task_members or asked.members
