"""RNN, GRU and LSTM, each direction as one scan.

The input's share of every step, with the biases, is one product before the scan. A step is then one
product with the recurrent weights, and one fused loop over the gates. The gates are sliced from the
product before any arithmetic, since fusion cannot see through a slice.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypedDict, Unpack

import strida as sd
from strida import nn
from strida.core import shapes
from strida.core.errors import ShapeError
from strida.functions.types import cast
from strida.onnx.operators.activations import NAMED
from strida.onnx.operators.arranging import checked_lengths
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import filled
from strida.tensor.tensor import Tensor

# With this many rows a step's product is bound by arithmetic. An LSTM then multiplies x and h
# together, which saves storing and loading the input's share.
SMALLEST_JOINED_BATCH = 12

State: TypeAlias = tuple[Tensor, ...]
# From the state and the input's share to the next state, whose first part is the step's output.
Step: TypeAlias = Callable[[State, Tensor], State]
# An activation's name and parameters.
Activation: TypeAlias = tuple[str, tuple[float, ...]]


class Direction(NamedTuple):
    """The weights and activations of one direction. Gates follow each other along the rows."""

    w: Tensor
    r: Tensor
    input_bias: Tensor
    state_bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clip: float | None

    def activate(self, position: int, x: Tensor, clips: bool = True) -> Tensor:
        name, parameters = self.activations[position]
        x = sd.clip(x, -self.clip, self.clip) if self.clip and clips else x
        return NAMED[name][0](x, *parameters)


# From a direction and the input to what is scanned, and the step.
Cell: TypeAlias = Callable[[Direction, Tensor], tuple[Tensor, Step]]


def _gates(x: Tensor, count: int) -> list[Tensor]:
    size, rest = divmod(x.shape[-1], count)
    if rest:
        raise ShapeError(f"its weights have {x.shape[-1]} rows or biases for {count} equal parts")
    return [x[..., n * size : (n + 1) * size] for n in range(count)]


def _rnn_cell(way: Direction, xs: Tensor) -> tuple[Tensor, Step]:
    def step(state: State, x: Tensor) -> State:
        return (way.activate(0, x + nn.linear(state[0], way.r)),)

    return nn.linear(xs, way.w, way.input_bias + way.state_bias), step


def _gru_cell(way: Direction, xs: Tensor) -> tuple[Tensor, Step]:
    """The reset gate scales the state before its product, so a step has two products."""
    cut = 2 * way.r.shape[1]
    for_gates, for_candidate = way.r[:cut], way.r[cut:]

    def step(state: State, x: Tensor) -> State:
        (h,) = state
        update, reset = _gates(x[:, :cut] + nn.linear(h, for_gates), 2)
        carried = nn.linear(way.activate(0, reset) * h, for_candidate)
        return (_blended(way.activate(0, update), way.activate(1, x[:, cut:] + carried), h),)

    return nn.linear(xs, way.w, way.input_bias + way.state_bias), step


def _gru_cell_with_late_reset(way: Direction, xs: Tensor) -> tuple[Tensor, Step]:
    """The reset gate scales the state's product and its bias: ONNX's `linear_before_reset`."""
    *early_biases, late_bias = _gates(way.state_bias, 3)

    def step(state: State, x: Tensor) -> State:
        (h,) = state
        x_update, x_reset, x_candidate = _gates(x, 3)
        h_update, h_reset, h_candidate = _gates(nn.linear(h, way.r), 3)
        carried = way.activate(0, x_reset + h_reset) * (h_candidate + late_bias)
        candidate = way.activate(1, x_candidate + carried)
        return (_blended(way.activate(0, x_update + h_update), candidate, h),)

    bias = way.input_bias + sd.concat([*early_biases, sd.zeros_like(late_bias)])
    return nn.linear(xs, way.w, bias), step


def _blended(update: Tensor, candidate: Tensor, h: Tensor) -> Tensor:
    return (1 - update) * candidate + update * h


def _lstm_cell(way: Direction, xs: Tensor, couples_gates: bool) -> tuple[Tensor, Step]:
    peepholes = None if way.peepholes is None else _gates(way.peepholes, 3)
    bias, is_joined = way.input_bias + way.state_bias, xs.shape[1] >= SMALLEST_JOINED_BATCH
    weights = sd.concat([way.w, way.r], axis=1) if is_joined else way.r

    def step(state: State, x: Tensor) -> State:
        h, c = state
        if is_joined:
            i, o, f, candidate = _gates(nn.linear(sd.concat([x, h], axis=1), weights, bias), 4)
        else:
            i, o, f, candidate = _gates(x + nn.linear(h, weights), 4)
        if peepholes:
            i, f = i + peepholes[0] * c, f + peepholes[2] * c
        i = way.activate(0, i)
        c = (1 - i if couples_gates else way.activate(0, f)) * c + i * way.activate(1, candidate)
        o = o + peepholes[1] * c if peepholes else o
        return way.activate(0, o) * way.activate(2, c, clips=False), c

    return xs if is_joined else nn.linear(xs, way.w, bias), step


def _scan(
    step: Step, state: State, xs: Tensor, are_live: Tensor | None, reverse: bool
) -> tuple[State, Tensor]:
    """Where a step is not live, the state stays and the output is zero."""

    def masked(state: State, inputs: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
        x, is_live = inputs
        new = step(state, x)
        if is_live is None:
            return new, new[0]
        kept = tuple(sd.where(is_live, *pair) for pair in zip(new, state, strict=True))
        return kept, sd.where(is_live, new[0], 0)

    return sd.scan(masked, state, (xs, are_live), reverse=reverse)


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each takes the next alpha and beta, if it has a use for them."""
    found, sources = [], (iter(alphas), iter(betas))
    for name in map(str.lower, names):
        shapes.one_of(name, tuple(NAMED), "an activation")
        found.append((name, tuple(map(next, sources, NAMED[name][1]))))
    return found


class LayerAttributes(TypedDict, total=False):
    """What the three layers have in common: the keyword parameters of `_layer`."""

    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]
    activations: Sequence[str]
    clip: float | None
    direction: str
    hidden_size: int
    layout: int


class _Operands(NamedTuple):
    x: Tensor
    w: Tensor
    r: Tensor
    biases: Tensor | None
    lengths: Tensor | None
    starts: Sequence[Tensor | None]
    peepholes: Tensor | None = None


def _layer(
    cell: Cell,
    usual: Sequence[Activation],
    operands: _Operands,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    shapes.one_of(direction, ("forward", "reverse", "bidirectional"), "direction")
    _, w, r, biases, _, _, peepholes = operands
    x, starts, are_live = _sequences(operands, layout)
    given = _activations(activations, activation_alpha, activation_beta)
    biases = filled(0, (w.shape[0], 2 * w.shape[1]), x.dtype) if biases is None else biases
    results = []
    for n in range(1 + (direction == "bidirectional")):
        own = given[n * len(usual) : (n + 1) * len(usual)] or usual
        input_bias, state_bias = _gates(biases[n], 2)
        own_peepholes = None if peepholes is None else peepholes[n]
        way = Direction(w[n], r[n], input_bias, state_bias, own_peepholes, own, clip)
        xs, step = cell(way, x)
        is_reversed = n == 1 or direction == "reverse"
        state, ys = _scan(step, tuple(each[n] for each in starts), xs, are_live, is_reversed)
        results.append((ys, *state))
    y, *ends = (cast(sd.stack(column, axis=-3), x.dtype) for column in zip(*results, strict=True))
    return sd.moveaxis(y, 2, 0) if layout else y, *(sd.moveaxis(end, 0, layout) for end in ends)


def _sequences(operands: _Operands, layout: int) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """x with the steps first, the first states, and which steps lie within each sequence."""
    x = sd.moveaxis(operands.x, layout, 0)
    zeros = filled(0, (operands.w.shape[0], x.shape[1], operands.r.shape[2]), x.dtype)
    starts = [
        zeros if each is None or not x.shape[0] else sd.moveaxis(each, layout, 0)
        for each in operands.starts
    ]
    if operands.lengths is None:
        return x, starts, None
    lengths = checked_lengths(operands.lengths, x.shape[1], x.shape[0])[:, None]
    are_live = sd.arange(x.shape[0])[:, None, None] < lengths
    # A padded step is computed and dropped, but a NaN in it would still reach the gradients.
    # As in onnxruntime, a sequence without steps ends in zeros.
    return sd.where(are_live, x, 0), [sd.where(lengths > 0, each, 0) for each in starts], are_live


SIGMOID, TANH = ("sigmoid", ()), ("tanh", ())


@operator("RNN", attributes_of=_layer)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **attributes: Unpack[LayerAttributes],
) -> tuple[Tensor, ...]:
    return _layer(_rnn_cell, [TANH], _Operands(x, w, r, b, lengths, [h]), **attributes)


@operator("GRU", attributes_of=_layer)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Unpack[LayerAttributes],
) -> tuple[Tensor, ...]:
    cell = _gru_cell_with_late_reset if linear_before_reset else _gru_cell
    return _layer(cell, [SIGMOID, TANH], _Operands(x, w, r, b, lengths, [h]), **attributes)


@operator("LSTM", attributes_of=_layer)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Unpack[LayerAttributes],
) -> tuple[Tensor, ...]:
    cell = functools.partial(_lstm_cell, couples_gates=bool(input_forget))
    operands = _Operands(x, w, r, b, lengths, [h, c], peepholes)
    return _layer(cell, [SIGMOID, TANH, TANH], operands, **attributes)
