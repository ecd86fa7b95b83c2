"""Scalar loops over windows for median and mode pooling, for any device and any geometry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import TRUE, Expr, constant, minimum
from strida.kernel.lib.window.axis import WindowAxis
from strida.kernel.lib.window.extremes import holds
from strida.kernel.lib.window.nest import Six
from strida.kernel.lib.window.parameters import Scalar
from strida.kernel.lib.window.reducer import is_present

Load = Callable[[Six[Expr]], Expr]


def takes_part(value: Expr, nodata: Scalar | None) -> Expr:
    """Whether a value counts in its windows, which it does unless it is `nodata`."""
    return TRUE if nodata is None else is_present(value, nodata)


@contextmanager
def each_tap(axes: Six[WindowAxis], window: Six[Expr]) -> Iterator[Six[Expr]]:
    """Loop over a window's real elements."""
    d, h, w = axes.d.taps(window.d), axes.h.taps(window.h), axes.w.taps(window.w)
    with loop(0, d.length) as i, loop(0, h.length) as j, loop(0, w.length) as k:
        yield window._replace(
            d=d.first + i * d.step, h=h.first + j * h.step, w=w.first + k * w.step
        )


def median_gradient(
    axes: Six[WindowAxis],
    element: Six[Expr],
    index: Load,
    arrays: tuple[Load, Load, Load],
    nodata: Scalar | None,
    total_type: Type,
) -> Expr:
    """One element of dx: the sum of dy over the windows in which it is the first median.

    `arrays` loads x, dy and y.
    """
    x, dy, y = arrays
    total, value = Variable(constant(0, total_type)), x(element)
    with when(takes_part(value, nodata)), axes.d.each_window_with(element.d) as d:
        with axes.h.each_window_with(element.h) as h, axes.w.each_window_with(element.w) as w:
            window = element._replace(d=d, h=h, w=w)
            with when(holds(value, y(window))):
                first = Variable(index(element))
                with each_tap(axes, window) as other:
                    with when(holds(x(other), value) & takes_part(x(other), nodata)):
                        first.set(minimum(first.get(), index(other)))
                with when(first.get() == index(element)):
                    total.set(total.get() + dy(window).to(total_type))
    return total.get()
