import numpy as np
import pytest

from strida.kernel.lang.control import (
    define,
    finish,
    forever,
    leave,
    loop,
    otherwise,
    subroutine,
    when,
)
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import INT64
from tests.support.kernels import run


@pytest.mark.parametrize("bounds", [(0, 10, 1), (3, 4, 1), (5, 5, 1), (7, 2, 1), (-4, 9, 5)])
@pytest.mark.parametrize("is_known", [True, False])
def test_loops_run_as_range_does(bounds, is_known):
    def add_squares(given):
        total = Variable(0)
        with loop(*(bounds if is_known else [given[n] for n in range(3)])) as n:
            total.set(total.get() + n * n)
        finish(total.get())

    assert run(add_squares, np.array(bounds)) == sum(n * n for n in range(*bounds))


def test_conditions_and_subroutines():
    @subroutine
    def collatz_step(n, *, factor):
        following = Variable(INT64)
        with when(n % 2 == 0):
            following.set(n // 2)
        with otherwise():
            following.set(n * factor + 1)
        return following.get()

    def count_steps(start):
        n, steps = Variable(start[0]), Variable(0)
        with forever():
            with when(n.get() == 1):
                leave()
            n.set(collatz_step(n.get(), factor=3))
            steps.set(steps.get() + 1)
        finish(steps.get())

    assert run(count_steps, np.array([27])) == 111


def test_pure_values_are_made_once_and_outside_loops():
    def body(a, b):
        with loop(0, a) as n:
            assert a * b is a * b
            finish(a * b + n)
        return a

    (function,) = define("f", [INT64, INT64], body).procedures.values()
    assert [node.op for node in function.body] == ["mul", "loop", "return"]
    assert [node.op for node in function.body[1].bodies[0]] == ["add", "return"]


def test_a_value_does_not_outlive_its_loop():
    def body(stop):
        with loop(0, stop) as n:
            square = n * n
        return square + 1

    with pytest.raises(TypeError, match="used after its loop"):
        define("f", [INT64], body)
