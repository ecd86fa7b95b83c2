"""Rewrites that keep a function's meaning, in the order in which they run."""

import sys

from strida.core import settings
from strida.graph.ir import Function, verify
from strida.graph.passes.constants import fold_constants
from strida.graph.passes.dead_code import remove_dead_code
from strida.graph.passes.duplicates import merge_duplicates
from strida.graph.passes.folded_axes import keep_folded_axes
from strida.graph.passes.normal_cdf import find_normal_cdfs
from strida.graph.passes.primitives import expand_to_primitives
from strida.graph.passes.views import simplify_views
from strida.graph.printing import as_text

NEEDED = (expand_to_primitives, remove_dead_code)
ALL = (
    expand_to_primitives,
    fold_constants,
    find_normal_cdfs,
    keep_folded_axes,
    simplify_views,
    merge_duplicates,
    remove_dead_code,
)


def run_passes(function: Function, optimize: bool) -> Function:
    is_watched = settings.debug_level() >= settings.DEBUG_GRAPHS
    for rewrite in ALL if optimize else NEEDED:
        function = rewrite(function)
        if is_watched:
            print(f"strida: after {rewrite.__name__}\n{as_text(function)}", file=sys.stderr)
            verify(function)
    return function
