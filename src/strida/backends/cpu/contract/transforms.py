"""Winograd's minimal filtering for 3x3 windows, with squares of 2x2 or 4x4 results.

Along one axis, `side` results come from side + 2 products of transformed cells and transformed
weights. The interpolation points are 0, 1, -1 and infinity, and for side 4 also 2 and -2.
"""

from collections.abc import Callable, Sequence

from strida.kernel.values import Value, multiply_add

Line = Sequence[Value]


def _in_both_directions(square: Line, length: int, along: Callable[[Line], Line]) -> list[Value]:
    """Squares are lists in row-major order."""
    columns = [along(square[column::length]) for column in range(length)]
    return [value for row in zip(*columns, strict=True) for value in along(row)]


def transformed_weights(taps: Line, side: int) -> list[Value]:
    def along(g: Line) -> Line:
        ends = g[0] + g[2]
        if side == 2:
            return g[0], (ends + g[1]) * 0.5, (ends - g[1]) * 0.5, g[2]
        even, odd = multiply_add(g[2], 4, g[0]), g[1] * 2
        return (
            g[0] / 4,
            (ends + g[1]) / -6,
            (ends - g[1]) / -6,
            (even + odd) / 24,
            (even - odd) / 24,
            g[2],
        )

    return _in_both_directions(taps, 3, along)


def transformed_cells(cells: Line, side: int) -> list[Value]:
    def along(d: Line) -> Line:
        if side == 2:
            return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]
        even, odd = multiply_add(d[2], -4, d[4]), multiply_add(d[1], -4, d[3])
        far_even, far_odd = d[4] - d[2], d[3] - d[1]
        return (
            multiply_add(d[0] - d[2], 4, far_even),
            even + odd,
            even - odd,
            multiply_add(far_odd, 2, far_even),
            multiply_add(far_odd, -2, far_even),
            multiply_add(far_odd, -4, d[5] - d[3]),
        )

    return _in_both_directions(cells, side + 2, along)


def results_of(products: Line, side: int) -> list[Value]:
    def along(m: Line) -> Line:
        even, odd = m[1] + m[2], m[1] - m[2]
        if side == 2:
            return m[0] + even, odd + m[3]
        far_even, far_odd = m[3] + m[4], m[3] - m[4]
        return (
            m[0] + even + far_even,
            multiply_add(far_odd, 2, odd),
            multiply_add(far_even, 4, even),
            multiply_add(far_odd, 8, odd + m[5]),
        )

    return _in_both_directions(products, side + 2, along)
