"""The schedule for a product with few rows, whose time is that of reading B once.

A team of threads shares out K for one column, or for a few neighbouring columns if B is dense
across them. It multiplies what it loads with several rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments
from strida.backends.gpu.kernels.accessors import lane_of
from strida.backends.gpu.kernels.epilogue import picked
from strida.backends.gpu.kernels.gemm.product import (
    A,
    B,
    Line,
    Loading,
    Product,
    ProductConfig,
    ProductOf,
    accumulated,
)
from strida.backends.gpu.kernels.teams import WARP, Team, TeamConfig
from strida.core.dims import is_surely_same
from strida.core.rounding import ceil_div
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.values import Expr, constant, minimum
from strida.kernel.lib.window.reducer import State

MOST_ROWS = 16  # With more, a tile's reuse is worth its idle rows.
ROWS_AT_ONCE, COLUMNS_AT_ONCE, STEPS_AT_ONCE = 4, 4, 8


class FewRows(NamedTuple):
    rows: int  # Of one team.

    @classmethod
    def of(cls, rows: int, depth: int) -> "FewRows | None":
        if rows > MOST_ROWS or depth < WARP:
            return None
        return cls(1 if is_surely_same(rows, 1) else ROWS_AT_ONCE)

    @property
    def result_lanes(self) -> int:
        return 1

    def most_lanes(self, operand: int, is_deep: bool) -> int:
        return STEPS_AT_ONCE if is_deep else COLUMNS_AT_ONCE if operand == B else 1

    def sizes(self, config: ProductConfig, batch: int, rows: int, columns: int) -> dict[str, int]:
        down, across = ceil_div(rows, self.rows), columns // config.loading(B).lines
        teams = batch * down * across
        sizes = {"rows": rows, "columns": columns, "teams down": down, "teams across": across}
        return sizes | {"teams": teams, "threads": teams * WARP}

    def emit(
        self, config: ProductConfig, product_of: ProductOf, arguments: GpuArguments, block: Expr
    ) -> None:
        right, teams = config.loading(B), arguments.size("teams")
        team = Team(TeamConfig(WARP, is_spread=not right.is_deep), block)
        # Teams past the last repeat its work, since they must come to every barrier.
        rest, across = arguments.divided(minimum(team.number, teams - 1), "teams across")
        batch, down = arguments.divided(rest, "teams down")
        product, top, left = product_of(batch), down * self.rows, across * right.lines
        results: list[Expr] = []
        for total in self._own_totals(product, team, top, left):
            results += team.combined(tuple(lane_of(total, n) for n in range(right.lines)), _added)
        # Each member has all the results, and stores the one with its number.
        row, column = top + team.member // right.lines, left + team.member % right.lines
        is_wanted = (team.number < teams) & (team.member < len(results))
        with when(is_wanted & (row < arguments.size("rows"))):
            product.store(picked(results, team.member), row, column)

    def _own_totals(self, product: Product, team: Team, top: Expr, left: Expr) -> list[Expr]:
        """For each row, the sum over this member's share of K."""
        config, last_row = product.config, product.size("rows") - 1
        a, b, type = config.loading(A), config.loading(B), config.total_type
        rows = [product.line(A, minimum(top + n, last_row)) for n in range(self.rows)]
        columns, steps = product.line(B, left), max(a.steps, b.steps)
        totals = [Variable(constant(0, type.vector(b.lines))) for _ in rows]
        first, stop = product.depth_range()
        with loop(first + team.member * steps, stop, team.size * steps) as k:
            weights = _along_depth(columns, b, k, steps)
            for row, total in zip(rows, totals, strict=True):
                for x, w in zip(_along_depth(row, a, k, steps), weights, strict=True):
                    total.set(accumulated(x.to(type), w.to(type), total.get()))
        return [total.get() for total in totals]


def _along_depth(line: Line, loading: Loading, k: Expr, steps: int) -> Sequence[Expr]:
    """One value for each of several steps from k on."""
    loaded = [line(k + step) for step in range(0, steps, loading.steps)]
    if not loading.is_deep:
        return loaded
    return [lane_of(vector, lane) for vector in loaded for lane in range(loading.lanes)]


def _added(a: State, b: State) -> State:
    return tuple(x + y for x, y in zip(a, b, strict=True))
