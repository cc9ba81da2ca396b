"""What CONTRIBUTING.md promises: a new method takes a sampler and a line."""

from dataclasses import dataclass, replace

import torch
from study.stand_ins import scores, unfinished

from segdepth import Scorer, load
from segdepth.data.check import open_split
from segdepth.inference.samplers import Sampler
from segdepth.report.study.page import write_study_report
from segdepth.study import matrix
from segdepth.study.matrix import Method, methods_of
from segdepth.study.run import Selection, run_study


@dataclass(frozen=True)
class Mirrored:
    plain: Sampler

    def __call__(self, inputs):
        yield from self.plain(inputs)
        for sample in self.plain(inputs.with_images(inputs.images.flip(2))):
            yield replace(sample, **{name: values.flip(-1) for name, values in sample.maps.items()})


def test_new_methods_get_their_jobs_and_rows(again, data, tables, monkeypatch):
    new = [Method("mirrored", "mirrored pass", sampler=Mirrored), Method("slow", "slow start", changes=("epochs=1",))]
    monkeypatch.setattr(matrix, "methods_of", lambda asked, is_main: [*methods_of(asked, is_main), *new * is_main])
    study = again()
    jobs = {f"{kind}/seed-0/joint-{method.name}" for kind in ("scores", "times") for method in new}
    assert unfinished(study).keys() == {*jobs, "models/seed-0/joint-slow"}
    run_study(study, Selection(), write_study_report)
    assert {"mirrored pass", "slow start"} <= {row[0] for row in tables["methods"].rows if isinstance(row, list)}
    assert len((study.out / "models/seed-0/joint-slow/log.csv").read_text().splitlines()) == 1 + 3

    single, split = load(study.out / "models/seed-0/joint-member-01"), open_split(data)
    scorer = Scorer(depth_range=split.domain.depth_range, scores=["rmse"])
    for example in split:
        depths = torch.stack([single(example.image).depth, single(example.image.flip(1)).depth.flip(1)])
        scorer.update(depth=depths.mean(0)[None], true_depth=example.depth[None])
    found, plain = (
        scores(study.out / f"scores/seed-0/joint-{name}")["depth"]["rmse"] for name in ("mirrored", "single")
    )
    assert abs(found - scorer.compute()["depth"]["rmse"]) < abs(found - plain) / 5
