"""What earlier releases wrote still opens, gives the same numbers, and is resumed or taken for done.

Each test works on a copy in another folder. A failure here means that a user's files would break: see CONTRIBUTING.md.
"""

import csv
import json
import os
import re
import shlex
import shutil
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from released.formats import FORMATS, current_numbers, number_in, renumber
from released.store import IMAGE, about, answers, editions, inside, picked, wrapped_answers

import segdepth
from segdepth.data.streets import write_streets
from segdepth.inference.cache import list_cache

# Another CPU rounds otherwise, and may turn a pixel that lies on a threshold.
ROUNDING, TURNED = 1e-3, 5e-3
WHOLE = ("labels", "labels_trusted", "depth_trusted", "set_size")


@pytest.fixture(params=editions(), ids=lambda edition: edition.name)
def edition(request, tmp_path, monkeypatch):
    """The content of edition.json, inside a copy of its project. Reports are put together, but not drawn."""
    for module in ("report.results", "report.study.page"):
        monkeypatch.setattr(f"segdepth.{module}.write_report", lambda page, out: None)
    with inside(shutil.copytree(request.param, tmp_path / "moved")):
        yield about(request.param)


@pytest.fixture
def run(edition, cli):
    """Run the command that made `made` again, by default into that same place."""

    def run(made, out=None, *more, code=0):
        finished = cli(*shlex.split(edition["commands"][made]), "--out", out or made, *more)
        assert finished.code == code, finished.err
        return finished

    return run


def read(file):
    return json.loads(Path(file).read_text(encoding="utf-8"))


def stamps(place):
    files = [file for file in (Path(place), *Path(place).rglob("*")) if file.is_file()]
    return {file: file.stat().st_mtime_ns for file in files if not file.name.startswith(".")}


def assert_same_answers(found, stored, tolerance=ROUNDING):
    for name, values in stored.items():
        if name in WHOLE:
            assert np.not_equal(found[name], values).sum() <= 1, name
        else:
            np.testing.assert_allclose(found[name], values, tolerance, tolerance * np.mean(values), err_msg=name)


def assert_holds(found, stored, place=""):
    """Assert that all that is stored is found again. A later release may add keys."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format", "time", "environment"}:
            assert key in found, f"{place}/{key}"
            assert_holds(found[key], stored[key], f"{place}/{key}")
    elif isinstance(stored, list):
        assert len(found) == len(stored), place
        for index, pair in enumerate(zip(found, stored, strict=True)):
            assert_holds(*pair, f"{place}/{index}")
    else:
        assert found == (pytest.approx(stored, TURNED, TURNED) if type(stored) in (int, float) else stored), place


def headline(result):
    """Return the scores without curves and tables: on two small frames, one pixel can move an entry far."""
    scores = read(Path(result) / "scores.json")
    for task in ("segmentation", "depth"):
        scores[task] = {key: it for key, it in scores[task].items() if not isinstance(it, dict) or key == "thresholds"}
    return scores | {"joint": {}}


def test_every_format_has_its_number_listed_and_an_example():
    root = Path(segdepth.__file__).parent
    constants = {
        f"{'.'.join(file.relative_to(root).with_suffix('').parts)}:{name}"
        for file in root.rglob("*.py")
        for name in re.findall(r"^(\w*FORMAT) = ", file.read_text(encoding="utf-8"), re.MULTILINE)
    }
    assert constants == {constant for constant, _ in FORMATS.values()}
    stored = {(name, each["number"]) for edition in editions() for name, each in about(edition)["formats"].items()}
    assert current_numbers().items() - stored == set(), "Run: python -m tests.released.store"


def test_each_example_carries_its_number_and_no_absolute_path(edition):
    for name, each in edition["formats"].items():
        if each["file"]:
            assert {number_in(file) for file in Path().glob(each["file"])} == {each["number"]}, name
    for file in Path().rglob("*"):
        if file.suffix in (".json", ".toml", ".csv") or file.name == ".segdepth":
            assert not re.search(r'"(/|[A-Z]:\\)', file.read_text(encoding="utf-8")), file


def test_models_give_the_same_answers(edition):
    for model, stored in edition["answers"].items():
        found = answers(model)
        if model == "models/dropout":  # a release may draw other masks, which leaves the moments of 100 samples
            for name, tolerance in {"entropy": 0.02, "depth": 0.05, "depth_var_epistemic": 0.4}.items():
                assert np.mean(found[name]) == pytest.approx(np.mean(stored[name]), rel=tolerance), name
        else:
            assert_same_answers(found, stored)


@pytest.mark.parametrize("edition", editions()[1:], indirect=True, ids=lambda edition: edition.name)
def test_a_wrapped_models_calibration_gives_the_same_answers(edition):
    assert_same_answers(wrapped_answers(), edition["wrapped"])


def test_finished_work_is_left_as_it_is_under_any_transformers(edition, run, monkeypatch):
    monkeypatch.setattr("transformers.configuration_utils.__version__", "5.999.0")
    for made in edition["commands"].keys() - {"comparison"}:  # a comparison is computed anew each time
        before = stamps(made)
        run(made)
        files = {file: stamp for file, stamp in stamps(made).items() if "jobs" not in file.parts}  # records migrate
        changed = {file.name for file, stamp in files.items() if before.get(file) != stamp}
        assert changed <= {"predictions.json"} and before.keys() <= stamps(made).keys(), made
    assert not Path("study/superseded").exists()


@pytest.mark.parametrize("made", ["results/evaluated", "results/scored", "study"])
def test_finished_work_stays_done_on_a_fresh_copy_of_its_data_until_an_image_changes(run, made):
    def scores():
        return {file: stamp for file, stamp in stamps(made).items() if file.name in ("scores.json", "model.json")}

    before = scores()
    for file in Path("streets").rglob("*.png"):
        os.utime(file, (time.time() + 60,) * 2)
    for _ in range(2):  # the first run records the images' hash, and the second compares with it
        run(made)
        assert scores() == before

    # The last byte is no part of the pixels, and the size stays, so only a hash of the file sees this change.
    content = Path(IMAGE).read_bytes()
    Path(IMAGE).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    if made == "study":
        run(made, None, "--only", "scores/seed-0/joint-single")
        assert [file.parts[1] for file in before if scores().get(file) != before[file]] == ["scores"]
    else:
        assert "data.images was" in run(made, code=1).err


@pytest.mark.parametrize("model", ["models/heads", "models/student"])
def test_a_stopped_training_resumes_to_the_same_model(edition, run, model):
    def losses(folder):
        with Path(folder, "log.csv").open(encoding="utf-8") as file:
            return [float(row["loss"]) for row in csv.DictReader(file)]

    out = f"unfinished/{model}"
    assert "after step 3" in run(model, out).err
    assert losses(out) == pytest.approx(losses(model), rel=ROUNDING)
    assert_same_answers(answers(out), edition["answers"][model], TURNED)


def test_a_stopped_evaluation_resumes_to_the_same_scores(run):
    out = "unfinished/results/evaluated"
    assert "Resuming after 1 of 2" in run("results/evaluated", out, "--no-images").err
    assert_holds(headline(out), headline("results/evaluated"))


def test_saved_predictions_score_and_results_compare_as_before(run):
    run("results/scored", "scored")
    assert_holds(read("scored/scores.json"), read("results/scored/scores.json"))
    stored = read("comparison/comparison.json")
    run("comparison")
    assert_holds(read("comparison/comparison.json"), stored)


def test_predictions_are_written_as_before(run):
    run("predictions", "again")
    assert_holds(read("again/predictions.json"), read("predictions/predictions.json"))
    for file in Path("predictions").glob("*.png"):
        stored, found = Image.open(file), Image.open(f"again/{file.name}")
        assert (found.mode, found.getpalette()) == (stored.mode, stored.getpalette())
        close = np.isclose(found, stored, ROUNDING, atol=stored.mode.startswith("I"))
        assert close.mean() >= 1 - TURNED, file
    for file in Path("predictions").glob("*.npz"):
        stored, found = np.load(file), np.load(f"again/{file.name}")
        assert_same_answers(found, {name: stored[name] for name in stored if name != "format"})


def test_an_onnx_file_is_written_and_answers_as_before(edition, run):
    def about_file(session):
        ports = {each.name: [each.type, each.shape] for each in session.get_inputs() + session.get_outputs()}
        return ports | {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}

    run("model.onnx", "again.onnx")
    stored, again = (onnxruntime.InferenceSession(file) for file in ("model.onnx", "again.onnx"))
    found, expected = about_file(again), about_file(stored)
    assert found["promises"].keys() == expected.pop("promises").keys()  # sentences, whose wording may change
    assert_holds(found, expected)
    names = [each.name for each in stored.get_outputs()]
    assert [each.name for each in again.get_outputs()][: len(names)] == names
    maps = dict(zip(names, stored.run(names, {"image": np.asarray(Image.open(IMAGE))[None]}), strict=True))
    expected = {name: each for name, each in edition["answers"]["models/calibrated"].items() if name != "probs"}
    assert_same_answers({name: picked(maps[name][0]) for name in expected}, expected)


def test_cached_features_keep_their_names(run):
    before = set(Path("cache").rglob("*"))
    listed = list_cache()
    assert len(listed) > 1 and all(each.about and each.images for each in listed)
    run("results/evaluated", "again", "--no-images", "--scores", "rmse")
    assert set(Path("cache").rglob("*")) == before


def test_generated_streets_are_kept_unless_they_are_newer(edition):
    before, settings = stamps("streets"), {"train": 10, "test": 2, "size": (32, 32)}
    write_streets(Path("streets"), **settings)
    assert stamps("streets") == before
    renumber(Path("streets/generated.json"), 99)
    with pytest.raises(segdepth.SegdepthError, match=r"generated\.json has format 99"):
        write_streets(Path("streets"), **settings)


@pytest.mark.parametrize(
    ("file", "made", "out"),
    [
        ("results/evaluated/.segdepth", "results/evaluated", None),
        ("streets/dataset.toml", "results/scored", None),
        ("recipe.toml", "models/heads", None),
        ("models/ensemble/model.json", "predictions", None),
        ("unfinished/models/heads/checkpoint-0.pt", "models/heads", "unfinished/models/heads"),
        ("predictions/predictions.json", "predictions", None),
        ("predictions/test-00001.npz", "results/scored", "again"),
        ("results/scored/scores.json", "comparison", None),
        ("results/scored/images.npz", "comparison", None),
        ("results/evaluated/exhibits.npz", "comparison", None),
        ("unfinished/results/evaluated/state.npz", "results/evaluated", "unfinished/results/evaluated"),
        ("model.onnx", "model.onnx", None),
        ("plan.toml", "study", None),
        ("study/jobs/models/seed-0/joint-member-01.json", "study", None),
        ("study/models/seed-0/joint-member-01/model.json", "study", None),
        ("study/times/seed-0/joint-single/time.json", "study", None),
    ],
)
def test_a_newer_format_is_refused_by_name_and_left_alone(run, file, made, out):
    renumber(file := Path(file), 99)
    content = file.read_bytes()
    message = run(made, out, code=1).err
    assert re.search(rf"{re.escape(file.name)} has format 99, .* Upgrade segdepth", message), message
    assert file.read_bytes() == content
