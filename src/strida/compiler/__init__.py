"""The compiler, from a traced function to a program.

`ir.py` defines functions. `passes/` rewrites one, `fusion/` groups its nodes into kernels, and
`lowering/` gives each value a place in memory and each node its launches. `pipeline.py` runs these
stages in order.
"""

import importlib
from typing import TYPE_CHECKING

# The compiler is slow to import, so the layers above reach its entry points as
# `compiler.CompiledFunction`, which imports it on first use.
if TYPE_CHECKING:
    from strida.compiler import file as file
    from strida.compiler import passes as passes
    from strida.compiler import printing as printing
    from strida.compiler import profile as profile
    from strida.compiler.coverage import compiles as compiles
    from strida.compiler.dynamic import DynamicFunction as DynamicFunction
    from strida.compiler.pipeline import CompiledFunction as CompiledFunction
    from strida.compiler.replay import GenericFunction as GenericFunction
    from strida.compiler.single import compile_kernel as compile_kernel
    from strida.compiler.single import copy_into as copy_into
else:
    _MODULES = ("file", "passes", "printing", "profile")
    _HOMES = {
        "CompiledFunction": "pipeline",
        "DynamicFunction": "dynamic",
        "GenericFunction": "replay",
        "compile_kernel": "single",
        "compiles": "coverage",
        "copy_into": "single",
    }

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
