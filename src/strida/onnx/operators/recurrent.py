"""RNN, GRU and LSTM. The input's share of every step is one product, made beforehand."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import strida as sd
from strida import nn
from strida.core import shapes
from strida.functions.types import cast
from strida.onnx.operators.activations import NAMED
from strida.onnx.operators.arranging import checked_lengths
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import MOST_UNROLLED_TURNS, filled, unroll
from strida.tensor.tensor import Tensor

State = tuple[Tensor, ...]

LONG_BLOCK = 32  # Steps in one call.


class Cell(NamedTuple):
    """All of one direction that is not an array."""

    step: Callable[..., State]
    activations: tuple[tuple[str, tuple[float, ...]], ...]
    clip: float | None
    variant: int  # GRU's linear_before_reset, or LSTM's input_forget.

    def activate(self, position: int, x: Tensor, clips: bool = True) -> Tensor:
        name, parameters = self.activations[position]
        x = sd.clip(x, -self.clip, self.clip) if self.clip and clips else x
        return NAMED[name][0](x, *parameters)


def _gates(x: Tensor, count: int) -> tuple[Tensor, ...]:
    return sd.unstack(x.reshape(*x.shape[:-1], count, x.shape[-1] // count), axis=-2)


def _rnn_step(cell: Cell, x: Tensor, state: State, r: Tensor, bias: Tensor, _: Any) -> State:
    return (cell.activate(0, x + nn.linear(state[0], r, bias)),)


def _gru_step(cell: Cell, x: Tensor, state: State, r: Tensor, bias: Tensor, _: Any) -> State:
    (h,), cut = state, 2 * r.shape[1]
    update, reset = _gates(cell.activate(0, x[:, :cut] + nn.linear(h, r[:cut], bias[:cut])), 2)
    if cell.variant:
        carried = reset * nn.linear(h, r[cut:], bias[cut:])
    else:
        carried = nn.linear(reset * h, r[cut:], bias[cut:])
    return ((1 - update) * cell.activate(1, x[:, cut:] + carried) + update * h,)


def _lstm_step(
    cell: Cell, x: Tensor, state: State, r: Tensor, bias: Tensor, peepholes: Any
) -> State:
    h, c = state
    i, o, f, candidate = _gates(x + nn.linear(h, r, bias), 4)
    if peepholes is not None:
        peep_i, peep_o, peep_f = _gates(peepholes, 3)
        i, f = i + peep_i * c, f + peep_f * c
    i = cell.activate(0, i)
    c = (1 - i if cell.variant else cell.activate(0, f)) * c + i * cell.activate(1, candidate)
    o = o if peepholes is None else o + peep_o * c
    return cell.activate(0, o) * cell.activate(2, c, clips=False), c


@sd.jit(static_argnames="cell")
def _steps(
    cell: Cell, xs: Tensor, are_live: Any, state: State, weights: Any
) -> tuple[Tensor, State]:
    ys = []
    for t, x in enumerate(xs):
        new = cell.step(cell, x, state, *weights)
        ys.append(new[0] if are_live is None else sd.where(are_live[t], new[0], 0))
        if are_live is not None:
            new = tuple(sd.where(are_live[t], *pair) for pair in zip(new, state, strict=True))
        state = new
    return sd.stack(ys), state


def _one_way(
    cell: Cell, xs: Tensor, are_live: Any, state: State, weights: Any
) -> tuple[Tensor, State]:
    """A few steps at a time, so that a few plans serve a sequence of any length."""
    parts = [filled(0, (0, *state[0].shape), xs.dtype)]
    whole = len(xs) - len(xs) % LONG_BLOCK
    starts = [*range(0, whole, LONG_BLOCK), *range(whole, len(xs), MOST_UNROLLED_TURNS), len(xs)]
    for block in itertools.starmap(slice, itertools.pairwise(starts)):
        ys, state = _steps(
            cell, xs[block], None if are_live is None else are_live[block], state, weights
        )
        parts.append(ys)
    return sd.concat(parts), state


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[tuple[str, tuple[float, ...]]]:
    """Each takes the next alpha and beta, if it has a use for them."""
    found, sources = [], (iter(alphas), iter(betas))
    for name in map(str.lower, names):
        shapes.one_of(name, tuple(NAMED), "an activation")
        found.append((name, tuple(map(next, sources, NAMED[name][1]))))
    return found


def _layer(
    usual: Cell,
    arrays: Sequence[Any],
    starts: Sequence[Any],
    *,
    activation_alpha: Any = (),
    activation_beta: Any = (),
    activations: Any = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    shapes.one_of(direction, ("forward", "reverse", "bidirectional"), "direction")
    x, w, r, biases, lengths, peepholes = arrays
    x, count = sd.moveaxis(x, layout, 0), len(usual.activations)
    unroll(len(x))
    given = _activations(activations, activation_alpha, activation_beta)
    biases = filled(0, (len(w), 2 * w.shape[1]), x.dtype) if biases is None else biases
    zeros = filled(0, (len(w), x.shape[1], r.shape[2]), x.dtype)
    starts = [
        zeros if each is None or not len(x) else sd.moveaxis(each, layout, 0) for each in starts
    ]
    are_live = None
    if lengths is not None:
        lengths = checked_lengths(lengths, x.shape[1], len(x))[:, None]
        are_live = sd.arange(len(x))[:, None, None] < lengths
        # A padded step is computed and dropped, but a NaN in it would still reach the gradients.
        x = sd.where(are_live, x, 0)
        # As in onnxruntime, a sequence without steps ends in zeros.
        starts = [sd.where(lengths > 0, each, 0) for each in starts]
    results = []
    for way in range(1 + (direction == "bidirectional")):
        own = tuple(given[way * count : (way + 1) * count]) or usual.activations
        order = slice(None, None, -1 if way or direction == "reverse" else 1)
        input_bias, state_bias = _gates(biases[way], 2)
        ys, state = _one_way(
            usual._replace(activations=own, clip=clip),
            nn.linear(x, w[way], input_bias)[order],
            None if are_live is None else are_live[order],
            tuple(each[way] for each in starts),
            (r[way], state_bias, None if peepholes is None else peepholes[way]),
        )
        results.append((ys[order], *state))
    y, *ends = (cast(sd.stack(column, axis=-3), x.dtype) for column in zip(*results, strict=True))
    return sd.moveaxis(y, 2, 0) if layout else y, *(sd.moveaxis(end, 0, layout) for end in ends)


SIGMOID, TANH = ("sigmoid", ()), ("tanh", ())


@operator("RNN", attributes_of=_layer)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    return _layer(Cell(_rnn_step, (TANH,), None, 0), (x, w, r, b, lengths, None), [h], **attributes)


@operator("GRU", attributes_of=_layer)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    cell = Cell(_gru_step, (SIGMOID, TANH), None, linear_before_reset)
    return _layer(cell, (x, w, r, b, lengths, None), [h], **attributes)


@operator("LSTM", attributes_of=_layer)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Any = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    cell = Cell(_lstm_step, (SIGMOID, TANH, TANH), None, input_forget)
    return _layer(cell, (x, w, r, b, lengths, peepholes), [h, c], **attributes)
