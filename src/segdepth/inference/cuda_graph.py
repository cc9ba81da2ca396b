"""Running a `Graph` as a CUDA graph: its kernels are recorded once for each input shape, and then replayed together.

A single image is otherwise bound by the time that Python takes to launch them.
"""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from segdepth.core.calibration import Calibration
from segdepth.core.camera import Camera
from segdepth.core.fusion import MAX_DENSE_VALUES
from segdepth.core.prediction import Prediction
from segdepth.inference.checks import Maps, agree, maps_of
from segdepth.inference.graph import Graph

log = logging.getLogger(__name__)

Function = Callable[[Tensor], Maps]

MAX_SHAPES = 4
_CALLS_TO_REPLACE = 32  # before a new shape takes an old one's place, so that shapes in rotation are not captured anew
_MAX_COUNTED = 1024
_MAX_PIXELS = 2**22  # of a batch. A larger one keeps the GPU busy anyway, and its graph would hold much memory.


class Replayer:
    """Calls a graph on CUDA, and captures it the second time that it meets a shape and camera.

    It is not thread-safe. A replay reads the weights where they are, so it follows changes in place. Once a weight
    has been moved or a layer replaced, every capture is dropped.

    Args:
        compiles: Whether to compile before capturing. The compiler copies the weights.
    """

    def __init__(self, graph: Graph, compiles: bool = False) -> None:
        self.graph, self.compiles = graph, compiles
        self.captures: dict[Hashable, Capture] = {}  # the least recently used comes first
        self._calls: Counter[Hashable] = Counter()
        self._failed: set[Hashable] = set()
        self._state: list[object] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, (self.graph, self.compiles)

    def __call__(self, images: Tensor, camera: Camera | None, device: torch.device) -> Prediction:
        """Return the graph's prediction on `device`, for uint8 (B, H, W, 3) on any device."""
        lens = camera if any(model.uses_camera for model in self.graph.models) else None
        precision = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        key = images.shape, lens, device, precision, _matmul_precision()
        if capture := self.captures.pop(key, None):
            prediction = capture.predict(images)
            if self._state == self._read_state():  # after the launch, so that the GPU works meanwhile
                self.captures[key] = capture
                return prediction
            self.clear()
        images = images.to(device, non_blocking=not images.is_pinned())
        if self._is_due(key) and self._can_capture(images):
            # The compiler would draw other dropout masks than the first call did.
            if self.compiles and not any(model.is_stochastic for model in self.graph.models):
                try:
                    return self._capture(key, images, camera, compiles=True)
                except Exception as error:  # the compiler raises errors of many kinds
                    log.warning("Images of this size run without compiling, and so more slowly: %s", error)
            try:
                return self._capture(key, images, camera, compiles=False)
            except Exception as error:  # the plain call below either works or raises it too
                self._failed.add(key)
                log.debug("Images of this size run without a CUDA graph: %s", error)
        return self.graph(images, camera)

    def clear(self) -> None:
        """Drop every capture, and with them their memory."""
        self.captures.clear()
        self._calls.clear()

    def _is_due(self, key: Hashable) -> bool:
        if len(self._calls) >= _MAX_COUNTED:
            self._calls.clear()
            self._failed.clear()
        self._calls[key] += 1
        needed = 2 if len(self.captures) < MAX_SHAPES else _CALLS_TO_REPLACE
        return self._calls[key] >= needed and key not in self._failed

    def _can_capture(self, images: Tensor) -> bool:
        """Return False for large inputs, and for the user's own code, which a replay would not run."""
        classes = self.graph.models[0].members[0].classes
        if images[..., 0].numel() > _MAX_PIXELS or classes * images[0, ..., 0].numel() > MAX_DENSE_VALUES:
            return False
        return self.graph.has_only_known_code()

    def _capture(self, key: Hashable, images: Tensor, camera: Camera | None, compiles: bool) -> Prediction:
        """Capture the graph, and keep the capture only if its first answer is that of the plain call."""
        graph, device = self.graph, images.device
        if self._state != self._read_state():
            self.clear()
        with _for_capture(device):
            with torch.random.fork_rng([device]), WithoutHost():
                expected = graph(images, camera)
            function: Function = partial(graph_maps, graph, camera)
            other = 255 - images  # so that the check below notices anything that was taken for a constant
            if compiles:
                log.info("Compiling for %d images of %d×%d pixels at a time.", len(other), *other.shape[2:0:-1])
                function = compile_whole(function, other)
            tensors = graph.detector, [each.detach() for each in chain(graph.parameters(), graph.buffers())]
            capture = Capture(function, other, tensors, expected.calibration, next(iter(self.captures.values()), None))
        with torch.random.fork_rng([device]):
            prediction = capture.predict(images)
        if not agree(maps_of(prediction), maps_of(expected)):
            raise RuntimeError("its first answer differs from that of the plain call")
        if len(self.captures) >= MAX_SHAPES:
            del self.captures[next(iter(self.captures))]
            self._calls.clear()
        self.captures[key], self._state = capture, self._read_state()
        return prediction

    def _read_state(self) -> list[object]:
        """Return what a capture takes for granted: the layers, their hooks and rates, and where their tensors lie."""
        state: list[object] = []
        modules: list[nn.Module | None] = [self.graph]
        for module in modules:  # not Module.modules(), which takes longer than a replay
            if module is None:
                continue
            own = vars(module)
            modules += own["_modules"].values()
            state += module, len(own["_forward_hooks"]), len(own["_forward_pre_hooks"])
            state += own.get("p"), own.get("attention_dropout")
            for tensor in chain(own["_parameters"].values(), own["_buffers"].values()):
                if tensor is not None:
                    state += tensor.data_ptr(), self.compiles and not tensor.is_inference() and tensor._version
        return state


class Capture:
    """The recorded kernels of `function(images)`.

    Args:
        tensors: Whatever holds the other tensors that it reads. A replay must never read memory that has been freed.
        calibration: For its predictions.
        sibling: A capture whose working memory it shares. That is safe, since outputs are copied after each replay.
    """

    def __init__(
        self,
        function: Function,
        images: Tensor,
        tensors: object,
        calibration: Calibration | None = None,
        sibling: "Capture | None" = None,
    ) -> None:
        self._images, self._calibration, self._kept = images, calibration, (function, tensors)
        self._recording = torch.cuda.CUDAGraph()
        self._stream: torch.cuda.Stream = sibling._stream if sibling else torch.cuda.Stream()
        self._done: torch.cuda.Event = sibling._done if sibling else torch.cuda.Event()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), torch.random.fork_rng([images.device]):
            function(images)  # the libraries set up their workspaces for this stream
            self._stream.synchronize()
            torch.cuda.empty_cache()  # the recording has a pool of its own, and cannot use what that call left
            with _recording(self._recording, sibling and sibling._recording.pool()):
                self._maps = function(images)

    def predict(self, images: Tensor) -> Prediction:
        """Replay it for other images of that shape. The prediction has its own memory."""
        with torch.cuda.device(self._images.device):
            self._done.wait()  # the last replay may have been on another stream
            self._images.copy_(images, non_blocking=not images.is_pinned())
            self._recording.replay()
            maps: dict[str, Any] = {name: each.clone() for name, each in self._maps.items()}
            self._done.record()
        probs = maps.pop("probs", None)
        return Prediction(**maps, calibration=self._calibration, _probs=None if probs is None else probs.detach)


def graph_maps(graph: Graph, camera: Camera | None, images: Tensor) -> Maps:
    """Return the tensors of a graph's prediction by name."""
    return maps_of(graph(images, camera))


def compile_whole(function: Function, images: Tensor, backend: str = "inductor") -> Function:
    """Return the function compiled as one piece, for inputs like `images`, with what follows from weights folded.

    Tracing first leaves the compiler only tensor operations, and none of the Python that chose them.
    """
    from torch._inductor import config
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda pixels: function(pixels), tracing_mode="fake", _allow_non_fake_inputs=True)(images)
    compiled = torch.compile(traced, fullgraph=True, dynamic=False, backend=backend)

    def run(images: Tensor) -> Maps:
        with config.patch(freezing=True), torch.autocast(images.device.type, enabled=False):  # the trace has the casts
            return compiled(images)

    return run


class WithoutHost(TorchDispatchMode):
    """Raises before any operation that reads a value from the device, or copies one to it."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, aten = kwargs or {}, torch.ops.aten
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if operation is aten.index.Tensor:
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))
        on_host = [each.is_cpu for each in tensors if each.ndim or not each.is_cpu]
        if kwargs.get("device") and tensors:
            on_host += [tensors[0].is_cpu, torch.device(kwargs["device"]).type == "cpu"]
        uploads = operation is aten.lift_fresh.default and not tensors[0].is_cpu
        if uploads or len(set(on_host)) > 1 or (reads and not all(on_host)):
            raise RuntimeError(f"{operation} goes through the host")
        return operation(*args, **kwargs)


@contextmanager
def _for_capture(device: torch.device) -> Iterator[None]:
    """Make tensors that later calls may write to, and keep autocast from reusing a weight's earlier copy."""
    enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    with torch.cuda.device(device), torch.inference_mode(False), torch.no_grad():
        torch.clear_autocast_cache()
        with torch.autocast("cuda", dtype, enabled, cache_enabled=False):
            yield


@contextmanager
def _recording(recording: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Capture the current stream into a CUDA graph."""
    collects = gc.isenabled()
    gc.disable()  # destroying an earlier graph would spoil this one
    try:
        recording.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            recording.capture_end()
    except RuntimeError:
        # After a spoilt capture, torch's generator refuses to draw until another one has ended.
        with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            torch.zeros(1, device="cuda")
        raise
    finally:
        if collects:
            gc.enable()


def _matmul_precision() -> object:
    """Return torch's setting for TF32 in matrix products. It has two, and reading the older one can raise."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
