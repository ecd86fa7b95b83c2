"""The compiler's stages in order: passes, fusion, and for each layout of the inputs, lowering."""

import sys
from collections.abc import Container, Sequence
from typing import TypeAlias

from strida.compiler.control import Cond, Scan, While, subgraphs
from strida.compiler.fusion import fuse
from strida.compiler.ir import Function, Node
from strida.compiler.lowering.function import program_of_function
from strida.compiler.lowering.tuning import Tuner
from strida.compiler.passes import passes_for, run_passes
from strida.compiler.passes.captures import sink_constant_captures
from strida.compiler.passes.direct import with_direct_convolutions
from strida.compiler.printing import as_text, program_as_text
from strida.core import limits, settings
from strida.core.cache import Cache
from strida.core.device import AnyArray, Device
from strida.core.dims.substitution import distinct
from strida.core.spec import Strided
from strida.runtime.executable import Executable
from strida.runtime.program import Program

REMEMBERED_LAYOUTS = 8
Layout: TypeAlias = tuple[tuple[int, ...], ...]  # The strides of each input, in bytes.


class CompiledFunction:
    """A function after its passes and fusion. It is lowered for each layout that it is run on."""

    def __init__(
        self,
        function: Function,
        device: Device,
        optimize: bool = True,
        tune: bool = False,
        winograd: bool = True,
        row_major: Container[int] = (),
    ) -> None:
        """Lowering chooses the results' strides, except for those that `row_major` numbers."""
        self.device, self.optimize, self.winograd = device, optimize, winograd
        self.row_major = row_major
        self.tuner = Tuner(device, tune)
        _show("as traced", function)
        self.function = self._fused(function)
        self._executables: Cache[Layout, Executable] = Cache(REMEMBERED_LAYOUTS)

    def _fused(self, function: Function) -> Function:
        for spec in distinct(value.spec for node in function.nodes for value in node.outputs):
            limits.check_array(spec)
        function = function if self.winograd else with_direct_convolutions(function)
        passes = passes_for(self.optimize, self.device)
        function = fuse(run_passes(function, passes), self.optimize)
        _show("after fusion", function)
        nodes = list(map(self._with_fused_subgraphs, function.nodes))
        return Function(function.inputs, nodes, function.outputs)

    def _with_fused_subgraphs(self, node: Node) -> Node:
        if not isinstance(node.attributes, Cond | While | Scan):
            return node
        node = sink_constant_captures(node)
        fused = {name: self._fused(each) for name, each in subgraphs(node.attributes).items()}
        return node._replace(attributes=node.attributes._replace(**fused))

    def run(self, arrays: Sequence[AnyArray]) -> tuple[AnyArray, ...]:
        return self.for_inputs(arrays).run(arrays)

    def for_inputs(self, arrays: Sequence[AnyArray]) -> Executable:
        layout = tuple([array.strides for array in arrays])
        return self._executables.get(layout) or self.for_layout(layout)

    @property
    def dense_layout(self) -> Layout:
        dense = (Strided.dense(x.spec, tuple(range(len(x.shape)))) for x in self.function.inputs)
        return tuple(strided.byte_strides for strided in dense)

    def for_dense_inputs(self) -> Executable:
        return self.for_layout(self.dense_layout)

    def for_layout(self, layout: Layout) -> Executable:
        return self._executables.get_or_make(
            layout, lambda: Executable(self.lowered(layout), self.device)
        )

    def lowered(self, layout: Layout) -> Program:
        feeds = [
            Strided(x.shape, x.dtype, tuple(step // x.dtype.itemsize for step in strides))
            for x, strides in zip(self.function.inputs, layout, strict=True)
        ]
        program = program_of_function(
            self.function, feeds, self.device, self.tuner.plan, self.row_major
        )
        show_program(program)
        return program


def show_program(program: Program) -> None:
    if settings.debug_level() >= settings.DEBUG_GRAPHS:
        print(f"strida: after lowering\n{program_as_text(program)}", file=sys.stderr)


def _show(stage: str, function: Function) -> None:
    if settings.debug_level() >= settings.DEBUG_GRAPHS:
        print(f"strida: {stage}\n{as_text(function)}", file=sys.stderr)
