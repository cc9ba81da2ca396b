from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segdepth import SegdepthError
from segdepth.storage.resources import shipped_plans
from segdepth.study.folder import open_study
from segdepth.study.jobs import Score, Train, list_jobs
from segdepth.study.plan import OtherRecipe, OutOfDomain, Plan, Subset, read_plan
from segdepth.study.run import Selection


def jobs_of(plan, data, *changes):
    return list_jobs(open_study(plan, data, Path("unused"), changes, "cpu"))


@pytest.mark.parametrize("name", shipped_plans())
def test_a_shipped_plan_reads_the_same_from_a_copy(name, cli, tmp_path):
    (tmp_path / "copy.toml").write_text(cli("show", f"plan/{name}").out)
    assert read_plan(tmp_path / "copy.toml") == read_plan(name)
    assert name in cli("show").out.partition("Plans:")[2]


def test_a_name_that_a_recipe_shares_points_to_the_plan(cli):
    shown = cli("show", "paper-nyuv2")
    assert "epochs" in shown.out and "plan/paper-nyuv2" in shown.err


def test_the_papers_plan_trains_each_distinct_model_once(streets):
    jobs = jobs_of("paper-cityscapes", streets)
    recipes = [job.recipe for job in jobs if isinstance(job, Train)]
    assert len(recipes) == len({recipe.model_dump_json() for recipe in recipes}) == 49
    assert Counter(recipe.tasks for recipe in recipes)["segmentation", "depth"] == 20 + 3
    assert Counter((recipe.heads, recipe.mc_dropout) for recipe in recipes) == {
        (1, 0): 40,
        (10, 0): 3,
        (1, 0.2): 3,
        (1, 0.5): 3,
    }
    scores = {job.name: job for job in jobs if isinstance(job, Score)}
    assert len(scores) == 3 * 5 + 2 * (3 + 4)
    ensemble = scores["scores/seed-0/joint-deep-ensemble"]
    assert ensemble.sizes == tuple(range(2, 21, 2))
    assert ensemble.needs[:1] == scores["scores/seed-0/joint-single"].needs
    assert len(scores["scores/seed-0/joint-deep-ensemble-val-rain-3"].needs) == 10


def test_jobs_follow_what_they_need_and_seeds_share_no_model(streets):
    jobs = jobs_of("demo", streets, "seeds=[0, 1]", "methods.student=true")
    places = {job.name: place for place, job in enumerate(jobs)}
    assert all(places[need.name] < places[job.name] for job in jobs for need in job.needs)
    recipes = [job.recipe.model_dump_json() for job in jobs if type(job) is Train]
    assert len(set(recipes)) == len(recipes)


def test_only_takes_the_named_jobs_and_what_they_need(streets):
    changes = ["methods.members=2", "methods.curve=[]", "methods.student=true"]
    study = open_study("demo", streets, Path("unused"), changes, "cpu")
    jobs = list_jobs(study)

    def select(pattern):
        return Selection([pattern]).jobs(study)[0]

    _, chosen = Selection(["scores/*student"]).jobs(study)
    names = ["joint-member-01", "joint-member-02", "joint-student", "joint-student"]
    assert [job.name.rpartition("/")[2] for job in chosen] == names
    assert select("models") == select("models/*") == [job for job in jobs if "models/" in job.name]
    assert select("seed-0") == jobs
    with pytest.raises(SegdepthError, match="--only nothing matches no job"):
        select("nothing")


def test_no_two_splits_share_a_job(streets):
    jobs = jobs_of("demo", streets, 'fog.splits=["軽霧", "濃霧", "fog-and-rain"]', 'rain.splits=["fog-and-rain"]')
    assert len({job.condition for job in jobs if isinstance(job, Score) and job.condition.split}) == 4


def test_fog_is_the_same_under_either_name(streets):
    short, long = (jobs_of("demo", streets, "fog={}", f"{key}.simulated=[0.25]") for key in ("fog", "shifts.fog"))
    assert short == long and "scores/seed-0/joint-single-simulated-fog-0.25" in {job.name for job in long}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["shifts.a.splits=[b-c]", "shifts.a-b.splits=[c]"], "Two jobs would be called .*a-b-c"),
        (["methods.recipes.mine={recipe = 'tiny', label = 'single pass'}"], "Two methods are labelled"),
        (["methods.recipes.mine={recipe = 'tiny', training.epoch = 1}"], r"\[methods.recipes.mine.training\]: epoch"),
    ],
)
def test_clashing_names_and_a_wrong_further_recipe_are_refused(streets, changes, message):
    with pytest.raises(SegdepthError, match=message):
        jobs_of("demo", streets, *changes)


@pytest.mark.parametrize("name", sorted(shipped_plans().keys() - {"demo"}))
def test_only_the_papers_plans_let_the_heads_take_turns(name):
    recipe = read_plan(name)[1]
    assert recipe.loss.every_head != name.startswith("paper") and not recipe.optimizer.catch_up


def test_paths_are_beside_the_plan_and_those_of_set_beside_the_user(tmp_path, monkeypatch, cli):
    (tmp_path / "plans").mkdir()
    (tmp_path / "plans" / "mine.toml").write_text(cli("show", "tiny").out)
    text = "\ufeffrecipe = 'mine.toml'\r\n[data]\r\nfolder = 'data\\city'\r\n[training]\r\ninput.size = [32, 64]\r\n"
    (tmp_path / "plans" / "plan.toml").write_bytes(text.encode())
    monkeypatch.chdir(tmp_path)
    changes = ["fog.folder=2024", "slurm.account=0815", "training.epochs=7"]
    changes += ["shifts.night.folder=7", "methods.recipes.a.recipe=plans/mine.toml"]
    plan, recipe = read_plan("plans/plan.toml", changes)
    assert (plan.data.folder, plan.fog.folder) == (str(tmp_path / "plans/data/city"), str(tmp_path / "2024"))
    assert plan.shifts["night"].folder == str(tmp_path / "7")
    assert plan.methods.recipes["a"].recipe == str(tmp_path / "plans/mine.toml")
    assert (plan.slurm.account, recipe.epochs, recipe.input.size, recipe.encoder) == ("0815", 7, (32, 64), "mit-b0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("methods.member=3", "did you mean methods.members"),
        ("methods.members=1", "members = 1 is the single pass"),
        ("methods.members=0", "set curve = "),
        ("epochs=4", r"Write training\.epochs instead"),
        ("training.heads=4", "the plan decides heads"),
        ("training.epoch=4", r"with \[training\]: epoch is no setting"),
        ("student.distill.k=4", r"with \[student\]: distill.k is no setting"),
        ("recipe=absent", "The recipe absent is no file"),
        ("seeds=[]", "seeds"),
        ("shifts.fog.every=2", r"write only \[fog\]"),
        ("shifts./up.every=2", "shifts./up"),
        ("subsets.day.ids=[a]", "subsets.day.splits is missing"),
        ("methods.recipes.mine={recipe = 'tiny', training.seed = 3}", "the plan decides seed"),
        ("format=2", "Upgrade segdepth"),
    ],
)
def test_a_mistake_in_a_plan_is_named(change, message):
    with pytest.raises(SegdepthError, match=message):
        read_plan("demo", [change])


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        (["methods.members=1000000"], "999"),
        (["methods.curve=[1000000]"], "999"),
        (["methods.samples=100000000"], "equal to 10000"),
        (["data.generate=[100000000, 1]"], "equal to 100000"),
        ([f"seeds=[{2**64}]"], "1000000"),
        ([f"seeds={list(range(10_000))}"], "at most 100"),
        ([f"fog.simulated={[n / 1000 for n in range(1000)]}"], "at most 100"),
        ([f"seeds={list(range(100))}", "methods.members=999"], "the limit is 5,000"),
    ],
)
def test_an_oversized_plan_is_refused_before_any_data_is_generated(changes, limit, cli, tmp_path):
    ended = cli("study", "demo", "--out", tmp_path / "out", *(f"--set={change}" for change in changes))
    assert ended.code == 1 and limit in ended.err and not (tmp_path / "out").exists()


def test_a_recipe_is_not_taken_for_a_plan(cli, tmp_path):
    (tmp_path / "tiny.toml").write_text(cli("show", "tiny").out)
    with pytest.raises(SegdepthError, match="is a recipe, not a plan"):
        read_plan(tmp_path / "tiny.toml")


def keys_of(settings, prefix=""):
    for name, field in settings.model_fields.items():
        yield prefix + name
        if hasattr(field.annotation, "model_fields"):
            yield from keys_of(field.annotation, f"{name}.")


VALUES = ["", "0", "-1", "1e999", "nan", "true", "[]", "[[]]", "{}", "{a = 1}", "'\\'", "~x/y", "1979-05-27", "a" * 999]


@given(st.lists(st.tuples(st.sampled_from(list(keys_of(Plan))), st.sampled_from(VALUES)), min_size=1, max_size=3))
def test_any_change_gives_a_plan_or_our_own_error(changes):
    try:
        plan, _ = read_plan("demo", [f"{key}={value}" for key, value in changes])
    except SegdepthError as error:
        assert "demo" in str(error) or "--set" in str(error)
    else:
        assert Plan.model_validate(plan.model_dump()) == plan


def test_every_key_of_a_plan_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "studies.md").read_text(encoding="utf-8")
    keys = [
        key
        for key in keys_of(Plan)
        if not key.startswith(("scoring.", "slurm.", "fog.", "rain.")) and key not in ("format", "data")
    ]
    for prefix, table in {"shifts": OutOfDomain, "subsets": Subset, "methods.recipes": OtherRecipe}.items():
        keys = [*(key for key in keys if key != prefix), *keys_of(table, f"{prefix}.NAME.")]
    assert [key for key in keys if f"`{key}`" not in manual and f"[{key}]" not in manual] == []
    assert all(f"`{name}`" in manual for name in shipped_plans())
