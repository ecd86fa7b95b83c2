"""Branches and loops as instructions, against the same Python code run eagerly."""

import sys

import numpy as np
import pytest

import strida as sd
from strida.compiler.pipeline import CompiledFunction
from strida.runtime.program import KernelCall, Loop, walk
from tests.support.graphs import GuardedDevice, assert_compiles_right, step_names, traced
from tests.support.kernels import TARGETS, python

RNG = np.random.default_rng(0)
XS, W = RNG.normal(size=(5, 8, 32)).astype("f4"), RNG.normal(size=(32, 32)).astype("f4") / 6


def swapping(xs, w):
    return sd.scan(lambda pair, x: ((pair[1] + x, pair[0]), pair[0]), (xs[0], xs[1].T.T), xs[::-1])


def results_that_are_inputs_constants_or_repeats(xs, w):
    def step(carry, x):
        y = carry[0] * 0.5 + x
        return (y, carry[1], sd.ones(3)), (y, y, x, w, y.T)

    return sd.scan(step, (xs[0], w, sd.zeros(3)), xs)


def nested(xs, w):
    def outer(total, x):
        last, rows = sd.scan(lambda h, row: (sd.tanh(h @ w + row), h), total, x)
        return sd.cond(last.sum() > 0, lambda: last * 2, lambda: total), rows

    return sd.scan(outer, xs[0, 0], xs)


def older_values_outlive_the_body(xs, w):
    early = sd.exp(xs[0])

    def body(state):
        n, h = state
        mixed = sd.flip(h + early, axis=0) @ w
        return n + 1, sd.tanh(sd.flip(sd.flip(mixed * 2) + 1) @ w)

    count, last = sd.while_loop(lambda state: state[0] < 3, body, (sd.asarray(0), xs[1]))
    return count, last + 1


def no_iterations(xs, w):
    return sd.while_loop(lambda x: x.sum() > 1e9, lambda x: x + 1, xs)


def with_a_host_call(xs, w):
    return sd.scan(lambda h, x: (sd.sort(h + x), sd.argsort(x)), xs[0], xs)


def without_elements(xs, w):
    return sd.scan(lambda h, x: ((h[0] + 1, h[1] + x.sum()), x), (xs[:0], w), xs[:, :0])


def both_ways(xs, reverse):
    return sd.scan(lambda h, x: (sd.tanh(h + x),) * 2, xs[0], xs, reverse=reverse)[1]


def joined_stacks(xs, w):
    twice, flat = both_ways(xs * 2, False), both_ways(xs * 3, True).reshape(40, 32)
    return (
        sd.stack([both_ways(xs, False), both_ways(xs, True)], axis=-1),
        sd.concat([twice, xs, twice], axis=1),
        sd.concat([flat, flat[::-1] * 2, both_ways(xs * 4, True).reshape(40, 32)], axis=1),
        sd.concat([xs[0].T, both_ways(xs * 5, False).reshape(32, 40)], axis=1),
    )


CASES = [
    joined_stacks,
    swapping,
    results_that_are_inputs_constants_or_repeats,
    nested,
    older_values_outlive_the_body,
    no_iterations,
    with_a_host_call,
    without_elements,
]


@pytest.mark.parametrize("f", CASES)
def test_it_agrees_with_python(f, device):
    device = GuardedDevice(TARGETS[0]) if device.is_host else device
    assert_compiles_right(f, XS, W, device=device, slack=4)


def recurrence(xs, w):
    return sd.scan(lambda h, x: (sd.tanh(h @ w + x), None), xs[0], xs)[0]


def program_of(f, *arrays):
    compiled = CompiledFunction(traced(f, *arrays), sd.device("cpu"), optimize=True, tune=False)
    return compiled.for_dense_inputs().program


def operators_in(block):
    return [each.operation.op for each in walk(block) if isinstance(each, KernelCall)]


def test_a_matrix_is_packed_once_and_not_in_each_iteration():
    given, captured = program_of(recurrence, XS, W), program_of(lambda xs: recurrence(xs, W), XS)
    for program, packs in ((given, 1), (captured, 0)):
        (loop,) = [each for each in program.instructions if isinstance(each, Loop)]
        assert operators_in(loop.body) == ["linear"]
        assert operators_in(program.instructions).count("pack") == packs


def test_scans_stack_their_results_where_they_are_joined():
    program = program_of(
        lambda xs: sd.stack([both_ways(xs, False), both_ways(xs, True)], axis=1), XS
    )
    calls = [each for each in program.instructions if isinstance(each, KernelCall)]
    assert all(each.operation.outputs[0].strided.shape == XS.shape[1:] for each in calls)


def test_nested_loops_and_branches_are_one_native_call():
    f, python_calls = sd.jit(nested), []
    executable = f.program(XS, W)._dense
    arrays = executable.arguments_for([XS, W])
    sys.setprofile(lambda _, event, __: event == "call" and python_calls.append(event))
    executable._run(arrays)
    sys.setprofile(None)
    assert not python_calls


def test_a_loop_is_one_step_of_a_profile():
    assert step_names(recurrence, XS, W)[-1] == "scan"
    assert step_names(with_a_host_call, XS, W)[-1] == "scan (host)"


def test_a_bad_index_in_a_late_iteration_is_explained(device):
    f = sd.jit(lambda table, indices: sd.scan(lambda _, n: (None, table[n]), None, indices)[1])
    table, indices = (sd.asarray(x, device=device) for x in (W, np.array([[1], [31], [77], [2]])))
    with pytest.raises(sd.BoundsError, match="77"):
        f(table, indices)


def test_the_limit_on_iterations_is_read_at_each_run(device, monkeypatch):
    f = sd.jit(lambda n: sd.while_loop(lambda i: i < n, lambda i: i + 1, n * 0))
    ten = sd.asarray(10, device=device)
    monkeypatch.setenv("STRIDA_MAX_TURNS", "9")
    with pytest.raises(sd.ModelError, match="STRIDA_MAX_TURNS"):
        f(ten)
    monkeypatch.setenv("STRIDA_MAX_TURNS", "10")
    assert int(f(ten)) == 10


@pytest.mark.skipif(sys.platform == "win32", reason="needs interval timers")
def test_ctrl_c_stops_an_endless_loop():
    python(
        """
        import signal

        f = sd.jit(lambda stop: sd.while_loop(lambda i: i != stop, lambda i: i + 1, stop * 0))
        assert int(f(np.int64(3))) == 3
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            f(np.int64(-1))
        except KeyboardInterrupt:
            assert int(f(np.int64(5))) == 5
        else:
            raise AssertionError("the loop ended")
        """,
        STRIDA_MAX_TURNS=2**62,
    )
