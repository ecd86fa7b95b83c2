"""Rewrites that keep a function's meaning, in the order in which they run."""

import sys
from collections.abc import Callable, Iterable

from strida.compiler.ir import Function, verify
from strida.compiler.passes.constants import fold_constants
from strida.compiler.passes.dead_code import remove_dead_code as remove_dead_code
from strida.compiler.passes.duplicates import merge_duplicates
from strida.compiler.passes.formulas import expand_formulas_for_export, expanding_formulas
from strida.compiler.passes.half_weights import keep_half_weights
from strida.compiler.passes.normal_cdf import find_normal_cdfs
from strida.compiler.passes.primitives import expand_to_primitives
from strida.compiler.passes.reduced_axes import keep_reduced_axes
from strida.compiler.passes.rounded_rows import round_rows
from strida.compiler.passes.softmax import find_softmax
from strida.compiler.passes.subnormals import flush_subnormal_biases
from strida.compiler.passes.tables import tabulate_bytes
from strida.compiler.passes.transposed_products import swap_transposed_products
from strida.compiler.passes.vector_products import reduce_vector_products, use_gemv_for_constants
from strida.compiler.passes.views import simplify_views as simplify_views
from strida.compiler.printing import as_text
from strida.core import settings
from strida.core.device import Device

# Both follow the expansion of formulas.
NEEDED = (expand_to_primitives, reduce_vector_products, remove_dead_code)
ALL = (
    expand_to_primitives,
    fold_constants,
    reduce_vector_products,
    find_normal_cdfs,
    keep_reduced_axes,
    swap_transposed_products,
    simplify_views,
    merge_duplicates,
    remove_dead_code,
    find_softmax,
    flush_subnormal_biases,
)


# In a model for other engines, and for `replace_head`, a linear layer should stay one, and the
# weights what they are.
FOR_EXPORT = (
    expand_formulas_for_export,
    *(each for each in ALL if each not in (reduce_vector_products, flush_subnormal_biases)),
)


# For a pass: a kernel, and what takes the pass's place on a device that has it.
WITH_KERNEL = {reduce_vector_products: ("linear", use_gemv_for_constants)}
# These come before all others, on a device that has the kernel.
FOR_KERNELS = {
    keep_half_weights: "matmul_widened",
    round_rows: "matmul_rounded",
    tabulate_bytes: "lookup",
}


def passes_for(optimize: bool, device: Device) -> list[Callable[[Function], Function]]:
    others = {old: new for old, (kernel, new) in WITH_KERNEL.items() if device.has_kernel(kernel)}
    first = [each for each, kernel in FOR_KERNELS.items() if device.has_kernel(kernel)]
    later = [others.get(each, each) for each in (ALL if optimize else NEEDED)]
    return [*first, expanding_formulas(device), *later]


def run_passes(function: Function, passes: Iterable[Callable[[Function], Function]]) -> Function:
    is_watched = settings.debug_level() >= settings.DEBUG_GRAPHS
    for rewrite in passes:
        before, function = function, rewrite(function)
        if is_watched:
            verify(function)
            if (text := as_text(function)) != as_text(before):
                print(f"strida: after {rewrite.__name__}\n{text}", file=sys.stderr)
    return function
