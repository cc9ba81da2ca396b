"""What CONTRIBUTING.md promises: a new method takes a line."""

import torch
from study.stand_ins import scores, unfinished

from segdepth import Scorer, load
from segdepth.data.check import open_split
from segdepth.report.study.page import write_study_report
from segdepth.study import matrix
from segdepth.study.matrix import Method, methods_of
from segdepth.study.run import Selection, run_study


def test_new_methods_get_their_jobs_and_rows(again, data, tables, monkeypatch):
    new = [Method("slow", "slow start", changes=("epochs=1",))]
    monkeypatch.setattr(matrix, "methods_of", lambda asked, is_main: [*methods_of(asked, is_main), *new * is_main])
    study = again("methods.flips=true")
    jobs = {f"{kind}/seed-0/joint-{name}" for kind in ("scores", "times") for name in ("flips", "slow")}
    assert unfinished(study).keys() == {*jobs, "models/seed-0/joint-slow"}
    run_study(study, Selection(), write_study_report)
    assert {"flips", "slow start"} <= {row[0] for row in tables["methods"].rows if isinstance(row, list)}
    assert len((study.out / "models/seed-0/joint-slow/log.csv").read_text().splitlines()) == 1 + 3

    single, split = load(study.out / "models/seed-0/joint-member-01"), open_split(data)
    scorer = Scorer(depth_range=split.domain.depth_range, scores=["rmse"])
    for example in split:
        depths = torch.stack([single(example.image).depth, single(example.image.flip(1)).depth.flip(1)])
        scorer.update(depth=depths.mean(0)[None], true_depth=example.depth[None])
    found, plain = (scores(study.out / f"scores/seed-0/joint-{name}")["depth"]["rmse"] for name in ("flips", "single"))
    assert abs(found - scorer.compute()["depth"]["rmse"]) < abs(found - plain) / 5
