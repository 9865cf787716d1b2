"""Compile a program for an H100 that is not there, and read from the compiler's output what a call costs."""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from odyssey_jax import xla

# Without a `driver_version`, XLA keeps control flow out of CUDA graphs.
H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3350000000000 l2_cache_size: 52428800 device_memory_size: 85000000000
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 } driver_version: "13.0.0"
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 19 } runtime_version { major: 13 }
"""

_BRIEF_DUMP = {"xla_dump_emitter_re": "none", "xla_dump_buffer_assignment_analysis": False}
_LAUNCHES = {"fusion", "copy", "copy-start", "sort", "custom-call"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = .*?[)}\]] ([a-z-]+)\(")
_CALLED = re.compile(r"(?:condition|body|to_apply|calls|_computations?)=(\{[^}]*\}|%[\w.-]+)")


class Program(NamedTuple):
    """A function as the product compiles it. Only the shapes of the arguments matter."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    donate: tuple[int, ...] = ()
    options: dict[str, Any] | None = None


class Cost(NamedTuple):
    """Of one call, in which each loop of unknown length goes round once and the longest branch is taken."""

    launches: int
    round_trips: int
    memory_bytes: int
    compile_s: float  # CPU-seconds, with tracing and the assembler


class _Instruction(NamedTuple):
    name: str
    opcode: str
    called: list[str]  # computations. A loop's are its condition and its body
    rounds: int | None


def cost_of(program: Program) -> Cost:
    """Compile a program. It must be traced inside `xla.as_accelerator`."""
    began = _cpu_seconds()
    with tempfile.TemporaryDirectory() as dump:
        compiled = lowered(program).compile((program.options or {}) | _BRIEF_DUMP | {"xla_dump_to": dump})
        on_host = _outside_graphs(Path(dump))
    text, memory = compiled.as_text(), compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Cost(*count(text, on_host), held + memory.temp_size_in_bytes, _cpu_seconds() - began)


def lowered(program: Program) -> jax.stages.Lowered:
    """The program for the H100, before the compiler has seen it."""
    sharding = jax.sharding.SingleDeviceSharding(_device())

    def placed(leaf: Any) -> jax.ShapeDtypeStruct:
        like = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        return jax.ShapeDtypeStruct(like.shape, like.dtype, weak_type=like.weak_type, sharding=sharding)

    return xla.lowered(program.function, *jax.tree.map(placed, program.arguments), donate=program.donate)


def count(text: str, on_host: set[str]) -> tuple[int, int]:
    """The launches and round trips of optimised HLO, given the names of what no CUDA graph holds."""
    computations, entry = _parsed(text)

    @functools.cache
    def of(computation: str) -> tuple[int, int]:
        parts = [(0, 0), *map(of_one, computations[computation])]
        return sum(launches for launches, _ in parts), sum(trips for _, trips in parts)

    def of_one(instruction: _Instruction) -> tuple[int, int]:
        name, opcode, called, rounds = instruction
        if opcode == "while":
            (tests, _), (launches, trips) = map(of, called)
            if rounds is None:  # the condition is asked twice, and the host waits for each answer
                return 2 * tests + launches, trips + 2 * (name in on_host)
            return rounds * (launches if name in on_host else tests + launches), rounds * trips
        if opcode in ("conditional", "call", "async-start"):
            launches, trips = map(max, zip(*map(of, called), strict=True))
            return launches, trips + (opcode == "conditional" and name in on_host)
        return opcode in _LAUNCHES, 0

    return of(entry)


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


@functools.cache
def _device() -> Any:
    return topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices[0]


def _parsed(text: str) -> tuple[dict[str, list[_Instruction]], str]:
    """The instructions of each computation, and the name of the entry."""
    computations: dict[str, list[_Instruction]] = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            instructions = computations[header[2]] = []
            if header[1]:
                entry = header[2]
        elif found := _INSTRUCTION.match(line):
            called = re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line)))
            rounds = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            instructions.append(_Instruction(found[1], found[2], called, rounds and int(rounds[1])))
    return computations, entry


def _outside_graphs(dump: Path) -> set[str]:
    """The instructions that the host runs itself. XLA lists its thunks again if it has made any graph."""
    (metadata,) = dump.glob("*.thunk_metadata.txt")
    pairs = re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', metadata.read_text())
    names = {int(number): name for name, number in pairs}
    (listing,) = [*dump.glob("*.thunk_sequence_after_thunk_passes.txt")] or dump.glob("*.thunk_sequence.txt")
    return {names[number] for number in _host_control_flow(listing.read_text())}


def _host_control_flow(listing: str) -> Iterator[int]:
    """The numbers of the loops and conditionals that are not indented under a command buffer."""
    graph = None  # the indentation of the one that is open
    for indent, number, kind in re.findall(r"^( *)(\d+): (k\w+)", listing, re.MULTILINE):
        if graph is None or len(indent) <= graph:
            graph = len(indent) if kind == "kCommandBuffer" else None
            if kind in ("kWhile", "kConditional"):
                yield int(number)
