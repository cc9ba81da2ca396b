"""The route that a GPU takes. The first tests prove on a CPU what can be proved there, and the others need CUDA."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import segdepth
from segdepth import Predictor
from segdepth.core.batch import Batch
from segdepth.core.calibration import Calibration, OodThreshold
from segdepth.core.camera import Camera
from segdepth.core.devices import seeded, stacking
from segdepth.core.example import Example
from segdepth.core.ood import MahalanobisDetector
from segdepth.inference.checks import keeps_the_answer
from segdepth.inference.cuda_graph import MAX_SHAPES, WithoutHost, compile_whole, graph_maps
from segdepth.inference.engine import Engine
from segdepth.models.encoder import create_encoder
from segdepth.models.model import Model
from segdepth.models.neck import NeckSettings
from segdepth.models.network import Architecture, Network
from segdepth.models.preprocess import FlipsAndScales, Preprocess
from segdepth.training.data import TrainBatch
from segdepth.training.losses import Objective
from segdepth.training.optimizer import make_optimizer
from segdepth.training.recipe import read_recipe

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

IMAGES = tiny.images(3, 50, 75)
CAMERA = Camera(70, width=75, height=50)
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
MAPS = ("probs", "entropy", "entropy_epistemic", "depth", "depth_var", "depth_var_epistemic", "unfamiliarity")


@pytest.fixture(scope="module")
def encoders(mit, tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in ("Dinov2", "ResNet", "ConvNext", "Swin")}
    for family, folder in folders.items():
        tiny.checkpoint(folder, family)
    return folders | {"MiT": mit}


def model(encoders, family="MiT", members=1, neck=False, frozen=False, changes=None, **settings):
    """Return a calibrated model with an out-of-distribution detector."""
    if neck:
        settings |= {"neck": NeckSettings(width=8, stages=1), "focal_range": (60, 120)}
    with seeded(0), torch.no_grad():
        encoder, networks = create_encoder(str(encoders[family]), pretrained=True).freeze(frozen), []
        for _ in range(members):
            own = encoder if frozen else copy.deepcopy(encoder)
            network = Network(own, Architecture(classes=5, depth=True, **settings))
            for tensor in network.trained_state().values():
                if tensor.is_floating_point():
                    tensor.add_(0.05 * torch.randn_like(tensor))
            networks.append(network.eval())
        width = encoder.channels[-1]
        detector = MahalanobisDetector(torch.randn(width), torch.randn(width, width))
    ood = OodThreshold(
        false_alarms=0.1, frames=9, threshold=1, reference="training", reference_frames=9, sha256="", features="last"
    )
    calibration = Calibration(temperature=1.3, variance_scale=2, familiarity=ood)
    whole = replace(Model.of(networks[0]), members=tuple(networks), calibration=calibration, detector=detector)
    return replace(whole, **changes or {})


KINDS = {
    "single pass": {},
    "heads": {"heads": 3},
    "members with heads": {"members": 2, "heads": 2},
    "necks on a frozen encoder": {"family": "Dinov2", "members": 3, "heads": 2, "neck": True, "frozen": True},
}
OTHER_KINDS = {
    "decoders on a frozen encoder": {"members": 2, "frozen": True},
    "fine-tuned DINOv2": {"family": "Dinov2", "members": 2, "heads": 2},
    "ResNet": {"family": "ResNet", "members": 2},
    "ConvNeXt": {"family": "ConvNext", "neck": True},
    "Swin": {"family": "Swin"},
    "windows": {"heads": 2, "changes": {"preprocess": Preprocess(mode="windows", size=(32, 48))}},
    "stretched": {"changes": {"preprocess": Preprocess(mode="stretch", size=(32, 48))}},
    "flips": {"members": 2, "changes": {"augmentation": FlipsAndScales(flips=True)}},
}


def maps(prediction):
    return {name: getattr(prediction, name).cpu() for name in MAPS}


# On a CPU, attention has no rule for vmap, and runs in a loop.
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("kind", ["members with heads", "necks on a frozen encoder"])
@torch.no_grad()
def test_the_graph_compiles_whole_and_its_batched_products_give_the_cpus_answers(encoders, kind):
    graph = Engine([model(encoders, **KINDS[kind])]).graph
    found = compile_whole(partial(graph_maps, graph, CAMERA), 255 - IMAGES, backend="eager")(IMAGES)
    torch.testing.assert_close({name: found[name] for name in MAPS}, maps(graph(IMAGES, CAMERA)), **CLOSE)


class Counting(TorchDispatchMode):
    """Counts the operations that launch a kernel."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view and operation is not torch.ops.aten._unsafe_view.default
        return operation(*args, **kwargs or {})


@torch.no_grad()
def operations(model, batch=2):
    """Count the graph's operations on tensors that have no values to read."""
    graph = Engine([replace(model, detector=model.detector.to("meta"))]).graph.to("meta")
    images = torch.empty(batch, 50, 75, 3, dtype=torch.uint8, device="meta")
    with WithoutHost(), Counting() as counting:
        assert graph(images, CAMERA).probs.shape == (batch, 5, 50, 75)
    return counting.count


@pytest.mark.parametrize("settings", [{}, {"family": "Dinov2", "neck": True, "frozen": True}], ids=["paper", "neck"])
def test_the_graph_reads_no_value_and_its_operations_do_not_grow_with_the_batch_heads_or_members(encoders, settings):
    for several in ("heads", "members"):
        few, many = (model(encoders, **settings, **{several: count}) for count in (2, 4))
        assert operations(few, batch=2) == operations(many, batch=5)


@pytest.mark.parametrize("kind", [kind for kind in OTHER_KINDS if kind != "stretched"])  # it takes Pillow off CUDA
def test_no_other_kind_reads_a_value(encoders, kind):
    assert operations(model(encoders, **OTHER_KINDS[kind]))


@pytest.mark.parametrize("recipe", ["paper-nyuv2", "nyuv2-lenses"])
def test_a_training_step_reads_no_value(encoders, recipe, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it refuses the device "meta"
    recipe = read_recipe(recipe)
    network = model(encoders, neck=bool(recipe.neck.width)).members[0].train()
    objective = Objective(network, recipe.loss, torch.ones(5), None).to("meta")
    optimizer = make_optimizer(network, recipe.optimizer)
    batch = TrainBatch(IMAGES, IMAGES[..., 0].short(), IMAGES[..., 0].float(), torch.ones(3)).to(torch.device("meta"))
    with WithoutHost():
        (objective(batch, 0)[:-1] / objective.divisors(batch)).sum().backward()
        optimizer.step()
    assert optimizer.state


@torch.no_grad()
def test_a_route_is_given_up_if_it_fails_or_changes_the_answer(encoders):
    graph = Engine([model(encoders)]).graph
    hook = graph.members[0].depth_heads[0].register_forward_hook

    @contextmanager
    def changing(change):
        with hook(lambda *call: change(call[2])):
            yield

    changes = [lambda maps: maps + 1e-4, lambda maps: maps + 0.2, lambda maps: maps * torch.nan, lambda maps: maps[9]]
    assert [keeps_the_answer(graph, IMAGES, changing(change)) for change in changes] == [True, False, False, False]


def test_dropout_samples_are_one_batch(encoders):
    counts = [operations(model(encoders, mc_dropout=0.2, changes={"samples": samples})) for samples in (2, 9)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    "trip", [lambda x: x.sum().item(), lambda x: x.cpu(), lambda x: x[x > 0], lambda x: torch.ones(2).to(x.device)]
)
def test_a_trip_to_the_host_is_noticed(trip):
    values = torch.ones(3, device="meta")
    with WithoutHost(), pytest.raises(RuntimeError, match="through the host"):
        trip(values)


class Small(Engine):
    """An engine on a device with room for two images."""

    device = torch.device("meta")

    def predict(self, batch, cache=None):
        self.sizes.append(len(batch.images))
        if len(batch.images) > 2:
            raise torch.OutOfMemoryError
        return self.graph(batch.images)


def test_batches_are_halved_when_memory_runs_out_and_stay_so(mit):
    engine = Small([Model.of(tiny.network(mit))])
    engine.sizes, examples = [], [Example(str(index), IMAGES[index % 3]) for index in range(12)]
    assert [example.id for example, _ in engine.predict_each(examples)] == [example.id for example in examples]
    assert engine.sizes == [8, 4, 2, 2, 2, 2, 2, 2]


def on_cuda(model, **options):
    return Engine([copy.deepcopy(model)], **options).to(torch.device("cuda"))


@needs_cuda
@pytest.mark.parametrize("kind", KINDS | OTHER_KINDS)
@torch.no_grad()
def test_cuda_gives_the_cpus_answers_and_never_changes_one(encoders, kind):
    built = model(encoders, **(KINDS | OTHER_KINDS)[kind])
    engine, batches = on_cuda(built), [Batch(tiny.images(2, 50, 75, seed), camera=CAMERA) for seed in range(4)]
    found = [engine.predict(batch) for batch in batches]
    for batch, prediction in zip(batches, found, strict=True):
        torch.testing.assert_close(maps(prediction), maps(Engine([built]).predict(batch)), **CLOSE)
    assert keeps_the_answer(engine.graph, IMAGES.cuda(), stacking(True))
    assert engine.replayer.captures


@needs_cuda
@pytest.mark.parametrize("kind", ["single pass", "necks on a frozen encoder"])
def test_on_cuda_dropout_samples_depend_only_on_the_seed_and_the_image(encoders, kind):
    built = model(encoders, mc_dropout=0.3, **KINDS[kind])
    engine, state = on_cuda(built), torch.cuda.get_rng_state()
    alone = engine.predict(Batch(IMAGES[2:]))
    together = engine.predict(Batch(IMAGES))
    assert engine.replayer.captures
    torch.testing.assert_close(maps(together[2]), maps(alone[0]), atol=1e-6, rtol=1e-6)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert not torch.allclose(on_cuda(built, seed=1).predict(Batch(IMAGES[2:])).probs, alone.probs)
    many = [Engine([built], samples=60), on_cuda(built, samples=60)]
    spreads = [each.predict(Batch(IMAGES[2:])).entropy_epistemic.mean().item() for each in many]
    assert spreads[1] == pytest.approx(spreads[0], rel=0.3)


def replace_a_weight(network):
    network.depth_heads[0].output.bias = torch.nn.Parameter(network.depth_heads[0].output.bias + 1)


CHANGES = {
    "in place": lambda network: network.depth_heads[0].output.bias.data.add_(1),
    "replaced": replace_a_weight,
    "hooked": lambda network: network.depth_heads[0].register_forward_hook(lambda *call: call[2] + 1),
}


@needs_cuda
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_follows_changes_to_the_network(mit, change, half):
    network = tiny.network(mit).cuda()
    predictor = Predictor(network)
    with torch.autocast("cuda", enabled=half):
        before = [predictor(IMAGES[0]).depth for _ in range(3)]
    assert predictor.engine.replayer.captures
    CHANGES[change](network)
    with torch.autocast("cuda", enabled=half):
        after, expected = predictor(IMAGES[0]).depth, Predictor(network)(IMAGES[0]).depth
    torch.testing.assert_close(after, expected)
    assert not torch.allclose(after, before[2])


@needs_cuda
def test_few_shapes_are_kept_and_threads_share_them(mit):
    predictor = Predictor(tiny.network(mit).cuda())
    images = [tiny.images(1, 40, 40 + 8 * index, index)[0] for index in range(MAX_SHAPES + 2)]
    expected = [predictor(image).probs for image in images]
    with torch.inference_mode():
        predictor(images[0])
    with ThreadPoolExecutor(3) as pool:
        found = [each.probs for each in pool.map(predictor, images * 3 + images[-1:] * 40)]
    torch.testing.assert_close(found, expected * 3 + expected[-1:] * 40)
    assert len(predictor.engine.replayer.captures) == MAX_SHAPES
    torch.testing.assert_close(copy.deepcopy(predictor)(images[0]).probs, expected[0])


@needs_cuda
@pytest.mark.parametrize("changes", [{}, {"frozen": True, "augment.views": 2, "neck.width": 8, "precision": "auto"}])
def test_a_model_trained_on_cuda_scores_there_as_on_a_cpu(streets, settings, changes, tmp_path):
    segdepth.train("tiny", streets, settings | changes, tmp_path / "model", device="cuda")
    predictors = [segdepth.load(tmp_path / "model", device=device) for device in ("cpu", "cuda")]
    expected, found = (segdepth.evaluate(predictor, streets).scores for predictor in predictors)
    for task, name in [("segmentation", "pixel_accuracy"), ("segmentation", "ece"), ("depth", "rmse")]:
        assert found[task][name] == pytest.approx(expected[task][name], abs=2e-3)


@needs_cuda
def test_fast_is_compiled_and_close_to_float32(encoders):
    built, batch = model(encoders, **KINDS["necks on a frozen encoder"]), Batch(IMAGES, camera=CAMERA)
    engine = on_cuda(built, fast=True)
    found = [engine.predict(batch) for _ in range(3)]
    assert engine.replayer.captures
    for prediction in found:
        torch.testing.assert_close(maps(prediction), maps(Engine([built]).predict(batch)), atol=0.02, rtol=0.02)
