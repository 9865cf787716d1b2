"""Every trick that depends on the compiler or the backend. `loops.py` builds its control flow on these.

The simulator is written once, for one episode. An accelerator runs it under `vmap`, and pays for each
launch. A CPU runs a batch fastest as one kernel that loops over the rows: branches are then real, a loop goes
round only as often as its own episode needs, and idle rows cost nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import compilation_cache
from jax._src import config as jax_config
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.scheduling_groups import xla_metadata_call
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool, Float, Int

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")

_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "",  # a kernel cannot call a library
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "tree_reduction_rewriter",  # LLVM vectorises a plain reduction, but no tree
}
# With its loops and branches in a CUDA graph, a tick never waits for the host. An option, unlike a flag,
# cannot add to XLA's defaults, so they are repeated here: all but WHILE.
_IN_CUDA_GRAPHS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"
_CUDA_OPTIONS = {"xla_gpu_enable_command_buffer": _IN_CUDA_GRAPHS}

_ALL_PAIRS = 2**16  # so many comparisons cost less than a scatter
_BLOCK = 16  # 32-bit lanes in the widest vector of a CPU
DECIDED = "decided"  # the name by which a backward pass knows what to keep

_target = jax.make_user_context(None)  # part of the key of every `jit`


def for_cpu() -> bool:
    """Whether what is being traced takes the branches that suit a CPU."""
    return jax.default_backend() == "cpu" and _target.value != "accelerator"


def in_kernel() -> bool:
    """Whether one row of a CPU's kernel is being traced. It can hold no sort, scatter or library call."""
    return _target.value == "kernel"


def as_accelerator() -> contextlib.AbstractContextManager:
    """Take an accelerator's branches in this thread, whatever the device: to test or cross-compile them."""
    return _target("accelerator")


def compiler_options(platform: str, *, quickly: bool = False) -> dict[str, Any]:
    """For a program that has `as_kernel`, `map_rows` or `update_rows` in it."""
    cpu = _CPU_OPTIONS | ({"xla_backend_optimization_level": 1} if quickly else {})
    return _CUDA_OPTIONS if platform == "gpu" else cpu if for_cpu() else {}


def is_debugging() -> bool:
    """Whether the caller has asked JAX to run operations one by one."""
    config: Any = jax.config
    return config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs


def planner_options(platform: str) -> dict[str, Any]:
    """For a planner's program, which is part of each tick but may hold any operation."""
    return _CUDA_OPTIONS if platform == "gpu" else {}


def as_kernel(function: Callable[[T], U], argument: T, *, kernel: bool = True) -> U:
    """On a CPU, compile a function as one kernel with its control flow, as XLA does for small loops."""
    if not (kernel and for_cpu()):
        return function(argument)
    # XLA aborts on a kernel with an argument that it has found to be unused. The inner call uses them all.
    inner = xla_metadata_call(function, inlineable="false")
    with _target("kernel"):
        return xla_metadata_call(inner, xla_cpu_small_call="true", inlineable="false")(argument)


def map_rows(compute: Callable[[T], U], rows: T, *, kernel: bool = True) -> U:
    """`jax.vmap(compute)(rows)`. Without `kernel`, `compute` may hold any operation."""
    if not (kernel and for_cpu()):
        return jax.vmap(compute)(rows)
    return as_kernel(lambda rows: lax.map(lambda row: compute(stored(row)), rows), rows)


def update_rows(update: Callable[[T], T], rows: T, needed: Bool[Array, " rows"], *, kernel: bool = True) -> T:
    """`map_rows`, but a row that is not `needed` stays as it is."""
    if not (kernel and for_cpu()):
        keep = jax.vmap(lambda needed, new, old: jax.tree.map(functools.partial(jnp.where, needed), new, old))
        return keep(needed, jax.vmap(update)(rows), rows)

    def following(index: Array | int) -> Array:
        return first_true(needed & (jnp.arange(len(needed)) > index))

    def visit(carry: tuple[Array, T]) -> tuple[Array, T]:
        index, rows = carry

        def put(column: Array, old: Array, new: Array) -> Array:
            return column if new is old else lax.dynamic_update_index_in_dim(column, stored(new), index, 0)

        row = stored(jax.tree.map(lambda column: column[index], rows))
        return following(index), jax.tree.map(put, rows, row, update(row))

    def loop(rows: T) -> T:
        return lax.while_loop(lambda carry: carry[0] < len(needed), visit, (following(-1), rows))[1]

    return as_kernel(loop, rows)


def one_by_one(search: Callable[..., T]) -> Callable[..., T]:
    """Under `vmap` on a CPU, run `search` for one episode after another, so that each loops only as it needs.

    Arguments are copied for each episode, so they must be small, and `search` must close over no array.
    No gradient passes.
    """

    def run(*arguments: Any) -> T:
        in_turn = jax.custom_batching.sequential_vmap(search) if for_cpu() and not in_kernel() else search
        return decided(in_turn(*lax.stop_gradient(arguments)))

    return run


def any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The flag itself, or under `vmap` whether any episode has it, so that `lax.cond` stays a branch."""
    return flag if in_kernel() else _any_in_batch(flag)


def while_any(busy: Callable[[T], Bool[Array, ""]], step: Callable[[T], T], initial: T) -> T:
    """`lax.while_loop` of a `step` that leaves the results alone once an episode is no longer `busy`.

    An accelerator steps the whole batch, so it selects nothing, and finds the condition along with the step.
    """
    if for_cpu():
        return lax.while_loop(busy, step, initial)

    def flagged(carry: T) -> tuple[Bool[Array, ""], T]:
        return any_in_batch(busy(carry)), carry

    return lax.while_loop(lambda pair: pair[0], lambda pair: flagged(step(pair[1])), flagged(initial))[1]


def stored(values: T) -> T:
    """The same pytree, computed once and by itself.

    XLA's CPU backend inlines what feeds a gather or a concatenation, and computes it again for each element.
    It drops an `optimization_barrier` before it fuses, but it keeps a call that may not be inlined.
    """
    if not for_cpu():
        return values
    with set_xla_metadata(inlineable="false"):
        return _identity(values)


def decided(values: T) -> T:
    """The outcome of a search. A gradient keeps it, so that its backward pass does not search again."""
    return values if in_kernel() else jax.tree.map(lambda value: checkpoint_name(value, DECIDED), values)


def stacked(rows: Sequence[Array]) -> Array:
    """`jnp.stack`. Fused with its neighbours, a kernel would choose the row anew for each element."""
    return stored(jnp.concatenate(stored([row[None] for row in rows])))


def viewed(words: Any, part: slice, dtype: type) -> Any:
    """`words[..., part].view(dtype)`. An accelerator fuses no slice that is only ever reinterpreted."""
    return words[..., part].view(dtype) if for_cpu() else words.view(dtype)[..., part]


def side_by_side(values: Sequence[Array]) -> Any:
    """Values that `jax.tree.map` treats alike: one array on a CPU, which computes them as a vector.

    An accelerator gets a tuple, because it ends a kernel where one element of an array needs another.
    """
    return stacked(values).T if for_cpu() else tuple(values)


def shortcut(applies: Callable[[], Bool[Array, ""]], quick: Callable[[], T], whole: Callable[[], T]) -> T:
    """`whole()`, or in a kernel `quick()` where that `applies` and so gives the same."""
    return lax.cond(applies(), quick, whole) if in_kernel() else whole()


def up_to(count: Int[Array, ""], compute: Callable[[Int[Array, " n"]], T], size: int) -> T:
    """`compute(jnp.arange(size))`, of which only the first `count` entries matter. Others may be zero."""
    if not in_kernel() or size < _BLOCK:
        return compute(jnp.arange(size))
    shapes = jax.eval_shape(compute := jax.jit(compute, inline=True), jnp.arange(_BLOCK))

    def block(number: Array, found: T) -> T:
        start = jnp.minimum(number * _BLOCK, size - _BLOCK)
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(put, found, compute(start + jnp.arange(_BLOCK)))

    zeros = jax.tree.map(lambda part: jnp.zeros((size, *part.shape[1:]), part.dtype), shapes)
    return lax.fori_loop(0, -(-jnp.minimum(count, size) // _BLOCK), block, zeros)


def rows_where(
    mask: Bool[Array, " n"], compute: Callable[[Int[Array, ""]], Array], otherwise: Array
) -> Array:
    """`compute(index)` for each true index, and `otherwise` in the other rows."""
    index = jnp.arange(len(mask))
    if not in_kernel():
        return jnp.where(mask[:, None], jax.vmap(compute)(index), otherwise[None])

    def visit(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        row, rows = carry
        return first_true(mask & (index > row)), lax.dynamic_update_index_in_dim(
            rows, stored(compute(row)), row, 0
        )

    start = first_true(mask), jnp.tile(otherwise, (len(mask), 1))
    return lax.while_loop(lambda carry: carry[0] < len(mask), visit, start)[1]


def first_true(mask: Bool[Array, " n"]) -> Int[Array, ""]:
    """The lowest true index, or `n`. An integer minimum vectorises on a CPU, and `argmax` does not."""
    return jnp.min(jnp.where(mask, jnp.arange(mask.size), mask.size))


def last_true(mask: Bool[Array, " n"]) -> Int[Array, ""]:
    """The highest true index, or -1."""
    return jnp.max(jnp.where(mask, jnp.arange(mask.size), -1))


def least(values: Float[Array, " n"]) -> Float[Array, ""]:
    """`jnp.min` of values that are not negative. A kernel vectorises it only on their bits."""
    if not in_kernel():
        return jnp.min(values)
    return lax.bitcast_convert_type(jnp.min(lax.bitcast_convert_type(values, jnp.int32)), jnp.float32)


def index_of_min(values: Float[Array, " n"], *, latest: bool = False) -> Int[Array, ""]:
    """`argmin` of values that are not negative. The earliest wins a tie, or the latest."""
    if not for_cpu():
        return _latest_argmin(values) if latest else jnp.argmin(values)
    bits = stored(lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32))
    return (last_true if latest else first_true)(bits == jnp.min(bits))


def smallest(
    values: Float[Array, " n"], count: int, limit: float
) -> tuple[Int[Array, " count"], Bool[Array, " count"]]:
    """The indices of the smallest values up to `limit`, in rising order, and which of the rows hold one.

    No value may be negative. The earliest wins a tie.
    """
    if not in_kernel():
        values = jnp.pad(values, (0, max(count - len(values), 0)), constant_values=jnp.inf)
        negated, index = lax.top_k(-values, count)
        return decided((index, -negated <= limit))

    def pick(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen, bits = carry
        index = first_true(bits == jnp.min(bits))
        put = functools.partial(lax.dynamic_update_index_in_dim, axis=0)
        return put(chosen, index, row), put(bits, np.int32(np.iinfo(np.int32).max), index)

    found, bits = jnp.minimum(jnp.sum(values <= limit), count), lax.bitcast_convert_type(values, jnp.int32)
    return lax.fori_loop(0, found, pick, (jnp.zeros(count, jnp.int32), bits))[0], jnp.arange(count) < found


def marked(index: Int[Array, "*n"], flag: Bool[Array, "*n"], size: int) -> Bool[Array, " size"]:
    """Which of so many places some index with a true flag points to."""
    index = jnp.where(flag, index, size).ravel()
    if len(index) * size <= _ALL_PAIRS:
        return jnp.max(jnp.where(stored(index)[None] == jnp.arange(size)[:, None], 1, 0), axis=1) > 0
    if not in_kernel():
        return jnp.zeros(size, bool).at[index].set(True, mode="drop")
    index = stored(index)

    def mark(at: Array, marks: Array) -> Array:
        place = lax.dynamic_index_in_dim(index, at, allow_negative_indices=False)[0]
        return lax.dynamic_update_slice(marks, np.ones(1, bool), [place], allow_negative_indices=False)

    return lax.fori_loop(0, len(index), mark, jnp.zeros(size + 1, bool))[:size]


def matmul(matrix: Float[np.ndarray, "m n"], vector: Float[Array, " n"]) -> Float[Array, " m"]:
    """A small product in full precision. As a sum it needs no library, and fuses with its neighbours."""
    if in_kernel():
        columns = jnp.unstack(stored(matrix.T * stored(vector)[:, None]))
        return stored(functools.reduce(lax.add, columns))
    if for_cpu():
        return jnp.matmul(matrix, vector, precision=lax.Precision.HIGHEST)
    return jnp.sum(matrix * vector[None], axis=1)


def short_scan(step: Callable[[T, Any], tuple[T, U]], carry: T, inputs: Any, **options: bool) -> tuple[T, U]:
    """`lax.scan` over some dozens of cheap steps. An accelerator unrolls them, or each would be a launch."""
    return lax.scan(step, carry, inputs, unroll=not for_cpu(), **options)


def single_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Let a function of 32-bit arrays serve a program that has turned on `jax_enable_x64`."""

    def narrowed(leaf: Any) -> Any:
        wide = isinstance(leaf, jax.Array) and leaf.dtype in (np.float64, np.int64)
        return leaf.astype(np.float32 if leaf.dtype == np.float64 else np.int32) if wide else leaf

    @functools.wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            return function(*arguments, **options)
        arguments, options = jax.tree.map(narrowed, (arguments, options))
        with jax.enable_x64(False):
            return function(*arguments, **options)

    return run


def lowered(
    function: Callable[..., Any], *arguments: Any, donate: tuple[int, ...] = ()
) -> jax.stages.Lowered:
    """A new trace of a function, whose text holds all its constants. JAX 0.12 leaves out large ones."""
    embedding = getattr(jax_config, "embedded_constants_max_bytes", None)
    with contextlib.nullcontext() if embedding is None else embedding(2**62), jax.disable_jit(False):
        return jax.jit(anew(function), donate_argnums=donate).lower(*arguments)


def anew(function: Callable[..., T], *first: Any) -> Callable[..., T]:
    """The function, with its first arguments if given, as an object that JAX has never traced."""
    return functools.update_wrapper(functools.partial(function, *first), function, ("__name__",), ())


@contextlib.contextmanager
def outside_jax_cache() -> Iterator[None]:
    """Compile without JAX's own cache on disk. What a CPU loads from there cannot be serialised."""
    with jax_config.persistent_cache_min_compile_time_secs(float("inf")):
        yield


def is_whole_cache_entry(content: bytes) -> bool:
    """Whether JAX can read a file of its compilation cache."""
    try:
        return bool(compilation_cache.decompress_executable(content))
    except Exception:  # each compressor that JAX may use has its own
        return False


def _latest_argmin(values: Float[Array, " n"]) -> Int[Array, ""]:
    """One reduction. Reversing the values for `argmin` would be a launch of its own."""

    def better(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        wins = (one[0] < other[0]) | ((one[0] == other[0]) & (one[1] > other[1]))
        return lax.select(wins, one[0], other[0]), lax.select(wins, one[1], other[1])

    pairs = lax.stop_gradient(values), jnp.arange(len(values), dtype=jnp.int32)
    return lax.reduce(pairs, (np.array(np.inf, values.dtype), np.int32(0)), better, (0,))[1]


@jax.jit
def _identity(values: T) -> T:
    return values


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    return flag


@_any_in_batch.def_vmap
def _reduce_over_batch(_size: int, _batched: Any, flags: Bool[Array, " batch"]) -> tuple[Array, bool]:
    return _any_in_batch(jnp.any(flags)), False
