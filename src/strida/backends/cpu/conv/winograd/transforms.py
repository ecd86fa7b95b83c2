"""Winograd's minimal filtering for 3x3 windows, with squares of 2x2 or 4x4 results.

Along one axis, `side` results come from side + 2 products of transformed inputs and transformed
weights. The interpolation points are 0 and infinity, with ±1 for side 2, or ±A and ±B for side 4.
"""

from collections.abc import Callable, Sequence

from strida.kernel.lang.values import Expr, multiply_add

Exprs = Sequence[Expr]

# They lose about a third as much to rounding as 1 and 2 do, and their powers are exact in binary.
A, B = 5 / 8, 3 / 2


def _in_both_directions(square: Exprs, length: int, along: Callable[[Exprs], Exprs]) -> list[Expr]:
    """Squares are lists in row-major order."""
    columns = [along(square[column::length]) for column in range(length)]
    return [value for row in zip(*columns, strict=True) for value in along(row)]


def transformed_weights(taps: Exprs, side: int) -> list[Expr]:
    def along(g: Exprs) -> Exprs:
        if side == 2:
            ends = g[0] + g[2]
            return g[0], (ends + g[1]) * 0.5, (ends - g[1]) * 0.5, g[2]

        def at(point: float, other: float) -> Expr:
            value = multiply_add(multiply_add(g[2], point, g[1]), point, g[0])
            return value * (1 / (2 * point**2 * (point**2 - other**2)))

        return g[0] * (1 / (A * B) ** 2), at(A, B), at(-A, B), at(B, A), at(-B, A), g[2]

    return _in_both_directions(taps, 3, along)


def transformed_patch(patch: Exprs, side: int) -> list[Expr]:
    def along(d: Exprs) -> Exprs:
        if side == 2:
            return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]

        def at_both(point: float, other: float) -> Exprs:
            even, odd = multiply_add(d[2], -(other**2), d[4]), multiply_add(d[1], -(other**2), d[3])
            return multiply_add(odd, point, even), multiply_add(odd, -point, even)

        first, last = (
            multiply_add(d[n], (A * B) ** 2, multiply_add(d[n + 2], -(A**2 + B**2), d[n + 4]))
            for n in (0, 1)
        )
        return first, *at_both(A, B), *at_both(B, A), last

    return _in_both_directions(patch, side + 2, along)


def results_of(products: Exprs, side: int) -> list[Expr]:
    def along(m: Exprs) -> Exprs:
        even, odd = m[1] + m[2], m[1] - m[2]
        if side == 2:
            return m[0] + even, odd + m[3]
        far_even, far_odd = m[3] + m[4], m[3] - m[4]
        return (
            m[0] + even + far_even,
            multiply_add(far_odd, B, odd * A),
            multiply_add(far_even, B**2, even * A**2),
            multiply_add(far_odd, B**3, multiply_add(odd, A**3, m[5])),
        )

    return _in_both_directions(products, side + 2, along)


# The gradient by the weights runs the same steps, with these two in the opposite direction.


def transformed_gradients(dy: Exprs, side: int) -> list[Expr]:
    """The transpose of `results_of`."""

    def along(d: Exprs) -> Exprs:
        if side == 2:
            return d[0], d[0] + d[1], d[0] - d[1], d[1]

        def at_both(point: float) -> Exprs:
            even, odd = multiply_add(d[2], point**2, d[0]), multiply_add(d[3], point**2, d[1])
            return multiply_add(odd, point, even), multiply_add(odd, -point, even)

        return d[0], *at_both(A), *at_both(B), d[3]

    return _in_both_directions(dy, side, along)


def taps_of(products: Exprs, side: int) -> list[Expr]:
    """The transpose of `transformed_weights`."""

    def along(m: Exprs) -> Exprs:
        if side == 2:
            even = (m[1] + m[2]) * 0.5
            return m[0] + even, (m[1] - m[2]) * 0.5, even + m[3]
        near, far = 1 / (2 * A**2 * (A**2 - B**2)), 1 / (2 * B**2 * (B**2 - A**2))
        even, far_even = m[1] + m[2], m[3] + m[4]
        return (
            multiply_add(even, near, multiply_add(far_even, far, m[0] * (1 / (A * B) ** 2))),
            multiply_add(m[1] - m[2], near * A, (m[3] - m[4]) * (far * B)),
            multiply_add(even, near * A**2, multiply_add(far_even, far * B**2, m[5])),
        )

    return _in_both_directions(products, side + 2, along)
