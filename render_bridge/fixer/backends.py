"""The ways to run the network. Each maps images of the network's own size, with colours from -1 to 1."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from odyssey_jax.errors import InputError, import_extra
from render_bridge.fixer import engines
from render_bridge.fixer.graphs import INPUT, OUTPUT, export
from render_bridge.fixer.network import Network, Weights

BackendName = Literal["torch", "compiled", "onnx", "tensorrt"]

CPU_BATCH_PIXELS = 2**17  # images this small are batched on a CPU, where each call has a fixed cost
WARM_UP_RUNS = 2  # compilation and the libraries' lazy set-up must be over before a CUDA graph is captured


@dataclasses.dataclass(frozen=True)
class Backend:
    """`run` may reuse the buffer that it returns."""

    run: Callable[[Tensor], Tensor]
    dtype: torch.dtype
    device: torch.device
    batch: int = 1  # on a GPU always 1: bfloat16 rounds differently at other sizes, and one image fills it


def open_backend(name: str, weights: Weights, device: torch.device | str | None) -> Backend:
    """Without a device, the current GPU if the backend can use one."""
    openers = {"torch": _torch, "compiled": _compiled, "onnx": _onnx, "tensorrt": _tensorrt}
    if name not in openers:
        raise InputError(f"Fixer has no backend {name!r}; choose from {', '.join(openers)}")
    has_cuda = torch.cuda.is_available() and (name != "onnx" or onnx_has_cuda())
    device = torch.device(device or ("cuda" if has_cuda else "cpu"))
    if device.type != "cuda":
        if name in ("compiled", "tensorrt"):
            raise InputError(f"Fixer's {name} backend needs a CUDA device; on {device} use torch or onnx")
        return openers[name](weights, device)
    if not has_cuda:
        needs = "a CUDA build of torch" + " and onnxruntime-gpu" * (name == "onnx")
        raise InputError(f"Fixer's {name} backend cannot use {device}: that needs a GPU and {needs}")
    with torch.cuda.device(device):
        return openers[name](weights, torch.device("cuda", torch.cuda.current_device()))


def _torch(weights: Weights, device: torch.device) -> Backend:
    if device.type == "cuda":
        return Backend(weights.network(torch.bfloat16, device), torch.bfloat16, device)
    rows, columns = weights.sizes.image_size
    batch = max(1, CPU_BATCH_PIXELS // (rows * columns))
    return Backend(weights.network(torch.float32, device), torch.float32, device, batch)


@torch.no_grad()
def _compiled(weights: Weights, device: torch.device) -> Backend:
    """Fused kernels from `torch.compile`, replayed as one CUDA graph. The blocks share one compilation."""
    network = weights.network(torch.bfloat16, device)
    parts = [network]
    if isinstance(network, Network):
        for half in (network.encoder, network.decoder):
            half.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        parts = [network.encoder, *network.transformer.blocks, network.decoder]
    for part in parts:
        # Otherwise kernels are chosen by timing, and sums round differently from one process to the next.
        part.compile(fullgraph=True, dynamic=False, options={"deterministic": True})
    example = torch.zeros((1, 3, *weights.sizes.image_size), dtype=torch.bfloat16, device=device)
    return Backend(_Replay(network, example), torch.bfloat16, device)


class _Replay:
    """A network's kernels, recorded once. It keeps alive the tensors whose addresses they use."""

    def __init__(self, network: nn.Module, source: Tensor) -> None:
        self._network, self._source, self._graph = network, source, torch.cuda.CUDAGraph()
        for _ in range(WARM_UP_RUNS):
            network(source)
        # JAX's threads may call CUDA meanwhile, which would break a capture in the default mode.
        with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            self._result = network(source)

    def __call__(self, image: Tensor) -> Tensor:
        self._source.copy_(image)
        self._graph.replay()
        return self._result


def onnx_has_cuda() -> bool:
    return "CUDAExecutionProvider" in import_extra("onnxruntime", "render").get_available_providers()


def _onnx(weights: Weights, device: torch.device) -> Backend:
    """ONNX Runtime reads and writes torch's buffers in place. It has no bfloat16 kernels for a CPU."""
    onnxruntime = import_extra("onnxruntime", "render")
    index, on_gpu = device.index or 0, device.type == "cuda"
    provider = ("CUDAExecutionProvider", {"device_id": index}) if on_gpu else "CPUExecutionProvider"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    stages = [
        (onnxruntime.InferenceSession(graph.path, options, [provider]), graph.output_shape)
        for graph in export(weights, torch.float32)
    ]

    def run(x: Tensor) -> Tensor:
        if on_gpu:
            torch.cuda.current_stream(device).synchronize()  # the runtime has a stream of its own
        for session, shape in stages:
            result, binding = x.new_empty(shape), session.io_binding()
            binding.bind_input(INPUT, device.type, index, np.float32, x.shape, x.data_ptr())
            binding.bind_output(OUTPUT, device.type, index, np.float32, shape, result.data_ptr())
            session.run_with_iobinding(binding)
            x = result
        return x

    return Backend(run, torch.float32, device)


def _tensorrt(weights: Weights, device: torch.device) -> Backend:
    stages = [engines.Engine(path, graph.output_shape) for graph, path in engines.build(weights)]

    def run(x: Tensor) -> Tensor:
        with torch.cuda.device(device):
            for stage in stages:
                x = stage(x)
        return x

    return Backend(run, engines.DTYPE, device)
