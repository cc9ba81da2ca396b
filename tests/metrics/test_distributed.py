"""Two real processes give the counts of one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from metrics.made_up import assert_same, part, scores
from metrics.two_processes import BATCH, PLANS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    commands = [[sys.executable, "-m", "metrics.two_processes", str(rank), str(folder)] for rank in (0, 1)]
    processes = [subprocess.Popen(command, cwd=Path(__file__).parents[1]) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("plan", [*PLANS, "padded with another prediction"])
def test_each_process_gets_the_scores_of_all_images_counted_once(found, plan):
    assert found[0][plan] == found[1][plan]
    assert_same(found[0][plan], scores(part(BATCH, [0]) if plan.startswith("one") else BATCH))


def test_padding_is_subtracted_even_if_only_the_last_batch_is_kept(found):
    assert [answers["only the last batch kept"] for answers in found] == [5, 5]


def test_images_without_ids_are_pooled(found):
    assert_same(found[1]["unnamed"], scores(BATCH | {"ids": None}))


def test_a_scorer_may_keep_to_its_process(found):
    assert_same(found[1]["alone"], scores(part(BATCH, [0])))


def test_one_process_saves_the_images_of_both(folder):
    assert json.loads((folder / "result" / "scores.json").read_text())["images"] == 2


def test_what_cannot_be_pooled_fails_in_every_process(found):
    for answers in found:
        assert "bins was 10 and is now 11" in answers["unlike"]
        assert "Processes 0 and 1 both scored the image '0'" in answers["early twice"]
        assert "different images under the id 'first'" in answers["same ids"]
