"""The paper's figures beside a study's."""

from dataclasses import replace

from segdepth.evaluation.sections.quoting import quotation_note, quotes_beside
from segdepth.metrics.results import Result
from segdepth.report.paper import MODELS, PaperResult, Topic
from segdepth.study.report.outcomes import Outcomes, Subject


class Quoting:
    """Collects the paper's figures that a table shows, for its caption."""

    def __init__(self, outcomes: Outcomes, protocol: str) -> None:
        self.outcomes, self.protocol = outcomes, protocol
        self.shown: list[PaperResult] = []
        self.results: dict[str, Result] = {}

    def beside(self, subject: Subject, topic: Topic) -> list[PaperResult]:
        result = self.outcomes.first(subject)
        results = {"": replace(result, scores=result.scores | {"protocol": self.protocol})}
        found = [quote for quote in quotes_beside(results, topic) if quote.model == MODELS[subject.kind]]
        if found and subject.every == 1:
            self.shown += found
            self.results = self.results or results
        return found if subject.every == 1 else []

    @property
    def note(self) -> str:
        return quotation_note(self.results, self.shown)
