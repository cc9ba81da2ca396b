"""One global batch, however it is cut up."""

from functools import partial

import pytest
import tiny
import torch
from probing import probe
from safetensors.torch import load_file

from segdepth import SegdepthError
from segdepth.models.folder import open_model
from segdepth.training.distributed import launch, make_fabric
from segdepth.training.recipe import read_recipe
from segdepth.training.train import train

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def probes(streets, quick, tmp_path_factory):
    results = {}
    for name, changes in {"one": [], "accumulated": ["accumulate=2"], "two": ["devices=2", "accumulate=2"]}.items():
        recipe = read_recipe("tiny", [*quick, "heads=3", "augment.scale=[0.5,2]", *changes])
        folder = tmp_path_factory.mktemp(name)
        launch(make_fabric(recipe, CPU), recipe.devices, partial(probe, recipe, streets, folder))
        results[name] = [load_file(folder / f"{rank}") for rank in range(recipe.devices)]
    return results


def part(results, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in results.items() if name.startswith(prefix)}


@pytest.mark.parametrize("way", ["accumulated", "two"])
def test_the_gradient_is_that_of_the_whole_batch(probes, way):
    for results in probes[way]:
        torch.testing.assert_close(part(results, "gradient"), part(probes["one"][0], "gradient"), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("way", ["one", "two"])
def test_heads_take_turns_and_an_idle_one_does_not_change(probes, way):
    for results in probes[way]:
        for step in range(4):
            for heads in ("class_heads", "depth_heads"):
                for head in range(3):
                    before, after = (part(results, f"{at} {heads}.{head}.") for at in (step, step + 1))
                    # DDP gives every process the first one's running statistics, a step late.
                    compared = [name for name in before if results is probes[way][0] or "running" not in name]
                    changed = {not torch.equal(before[name], after[name]) for name in compared if "bias" not in name}
                    assert changed == {head == step % 3}


def test_both_processes_hold_the_same_weights(probes):
    first, second = ({k: v for k, v in part(results, "4 ").items() if "running" not in k} for results in probes["two"])
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_two_processes_train_validate_and_save_an_ensemble(streets, quick, tmp_path):
    changes = ["devices=2", "members=2", "heads=3", "pretrained=true", "holdout.validation=1", "keep=best"]
    train(read_recipe("tiny", [*quick, *changes]), streets, tmp_path, device="cpu")
    assert open_model(tmp_path).method == "deep ensemble of 2 members; sub-ensemble of 3 heads"
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 1 + 2 * 6


def test_an_error_in_the_processes_arrives_as_one_message(streets, quick, tmp_path):
    tiny.checkpoint(tmp_path / "vit", "Dinov2")
    frozen = [f"encoder={tmp_path / 'vit'}", "pretrained=true", "frozen=true", "augment.views=2", "neck.width=8"]
    recipe = read_recipe("tiny", [*quick, *frozen, "devices=2", "optimizer.learning_rate=1e30"])
    with pytest.raises(SegdepthError, match=r"^(The loss|A weight) of member 0 .* Lower optimizer"):
        train(recipe, streets, tmp_path / "model", device="cpu")
