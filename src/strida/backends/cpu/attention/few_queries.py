"""Attention for a few rows, as in decoding, where the limit is reading the keys and the values.

They are read in place, once for all the heads that share them. There may be few heads, so the keys
are cut into parts, by their number alone. A second launch merges the parts' softmax states.
"""

from typing import NamedTuple

from strida.backends.cpu.attention.head import (
    KEY,
    QUERY,
    VALUE,
    Head,
    HeadConfig,
    Heads,
    SoftmaxState,
    softmax_lanes,
)
from strida.backends.cpu.codegen.target import Target
from strida.core.dims import larger
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Pointer, Variable, local_array, subnormals_as_zero
from strida.kernel.lang.types import FLOAT32
from strida.kernel.lang.values import Expr, constant, minimum, multiply_add, take
from strida.kernel.lib.axes import Cut, take_piece

MOST_ROWS = 8  # From here on, packing for a GEMM pays.
KEYS = 64  # In a block, which stays in the first cache while the rows take turns.
WANTED_CHUNKS, FEWEST_KEYS = 12, 2 * KEYS
MOST_ACCUMULATORS = 8


class Config(NamedTuple):
    head: HeadConfig
    nr: int  # The columns of the values that are summed at a time.


def plan(target: Target, heads: Heads, k: Strided, v: Strided) -> list[Launch] | None:
    """None unless the rows are few, and each key and value is a run of whole vectors."""
    (depth, keys), width, lanes = k.shape[-2:], v.shape[-1], target.vector_bits // FLOAT32.bits
    if heads.rows > MOST_ROWS or k.strides[-2] != 1 or v.strides[-1] != 1:
        return None
    if depth % lanes or width % lanes:
        return None
    nr = next(n * lanes for n in range(MOST_ACCUMULATORS, 0, -1) if width % (n * lanes) == 0)
    wanted = ceil_div(keys, ceil_div(WANTED_CHUNKS, heads.number))
    parts = Cut.evenly(keys, larger(wanted, FEWEST_KEYS), softmax_lanes(target))
    state = SoftmaxState.elements(heads.rows, width, softmax_lanes(target), nr)
    sizes = heads.sizes | parts.sizes("keys") | {"rows": heads.rows, "state": state}
    config, chunks = Config(heads.config, nr), heads.number * parts.pieces
    workspace = chunks * state * FLOAT32.bytes
    return [
        Launch(generate, config, sizes, chunks, workspace_bytes=workspace),
        Launch(generate_merge, config, sizes, heads.number, workspace_bytes=workspace),
    ]


def _state(config: Config, head: Head, chunk: Expr) -> SoftmaxState:
    workspace = head.arguments.buffer(VALUE + 2 + len(config.head.walks), FLOAT32)
    memory = workspace + chunk * head.size("state")
    return SoftmaxState(memory, head.size("rows"), head.size("width"), head.lanes, config.nr)


def generate_merge(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    head, parts = Head(target, config.head, arguments, chunk), arguments.size("keys pieces")
    state = _state(config, head, chunk * parts)
    with loop(0, state.rows) as row:
        with subnormals_as_zero(), loop(1, parts) as part:
            state.absorb(row, part * arguments.size("state"))
        head.finish(row, state, row)


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _Part(target, config, arguments, chunk).emit()


class _Part:
    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.first, self.stop, rest = take_piece(arguments, "keys", chunk)
        self.head, self.size = Head(target, config.head, arguments, rest), arguments.size
        self.state, self.lanes = _state(config, self.head, chunk), self.head.lanes // 2
        self.lines = local_array(FLOAT32.vector(MOST_ROWS * KEYS))
        self.key_step = self.size(f"inner stride {KEY}")
        self.value_step = self.size(f"down stride {VALUE}")

    def emit(self) -> None:
        head, state = self.head, self.state
        with loop(0, state.rows) as row:
            state.clear(row)
        with loop(self.first, self.stop, KEYS) as first:
            count = minimum(self.stop - first, KEYS)
            keys = head.start_of(KEY) + first * self.key_step
            values = head.start_of(VALUE) + first * self.value_step
            with loop(0, state.rows) as row:
                line = self.lines + row * KEYS
                with subnormals_as_zero():
                    self._multiply_by_keys(row, keys, count, line)
                top = head.score(row, first, count, line.__add__, line)
                with subnormals_as_zero():
                    head.exponentiate(line, count, state.raise_top(row, top), state.totals(row))
            with subnormals_as_zero(), loop(0, state.rows) as row:
                self._weigh_values(row, values, count, self.lines + row * KEYS)

    def _multiply_by_keys(self, row: Expr, keys: Pointer, count: Expr, line: Pointer) -> None:
        lanes, query = self.lanes, self.head.start_of(QUERY, self.head.position(row))
        with loop(0, count, lanes) as first:
            starts = [keys + minimum(first + n, count - 1) * self.key_step for n in range(lanes)]
            totals = [Variable(constant(0, FLOAT32.vector(lanes))) for _ in starts]
            with loop(0, self.size("depth"), lanes) as n:
                part = (query + n).load(lanes)
                for key, total in zip(starts, totals, strict=True):
                    total.set(multiply_add(part, (key + n).load(lanes), total.get()))
            (line + first).store(_sums_of_lanes([total.get() for total in totals]))

    def _weigh_values(self, row: Expr, values: Pointer, count: Expr, line: Pointer) -> None:
        nr = self.state.nr
        with loop(0, self.size("width"), nr) as column:
            total = Variable(constant(0, FLOAT32.vector(nr)))
            with loop(0, count) as key:
                value = (values + key * self.value_step + column).load(nr)
                total.set(multiply_add(line[key], value, total.get()))
            sums = self.state.sums(row, column)
            sums.store(sums.load(nr) + total.get())


def _sums_of_lanes(vectors: list[Expr]) -> Expr:
    """Lane n is the sum of vector n. Each round halves the vectors, with near shuffles first."""
    lanes, step = len(vectors), 1
    while len(vectors) > 1:
        lower = [n - step + lanes if n & step else n for n in range(lanes)]
        upper = [n + step for n in lower]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, step = [take(pair, lower) + take(pair, upper) for pair in pairs], 2 * step
    return vectors[0]
