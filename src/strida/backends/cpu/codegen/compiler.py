"""Turns the kernel language into machine code in this process, by way of the disk cache."""

import ctypes
import functools
import hashlib
import json
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

import llvmlite

from strida.backends.cpu.codegen.printer import print_module
from strida.backends.cpu.codegen.target import Target, host, llvm
from strida.core import settings
from strida.kernel import cache
from strida.kernel.lang.tree import Module

if TYPE_CHECKING:
    from llvmlite import binding

# build(symbol) gives the code, and the names of the sizes that it takes.
Build: TypeAlias = Callable[[str], tuple[Module, list[str]]]


T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class LoadedCode:
    """A kernel's machine code in this process. The address is valid while this object lives."""

    address: int
    size_names: list[str]


class _Loading(NamedTuple):
    code: weakref.ref[LoadedCode]
    # LLVM frees code only with its engine, so each kernel has one.
    engine: "binding.ExecutionEngine"


def immortal(value: T) -> T:
    """Keep an object alive for native code until the process ends, even past the interpreter."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


_loaded: dict[tuple[str, Target], _Loading] = immortal({})

# A child must not inherit LLVM in the middle of another thread's work.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def load(identity: str, target: Target, build: Build) -> LoadedCode:
    """The code that `identity` stands for. `build` is called only if no cache has it."""
    with _lock:
        _unload_unused()
        loading = _loaded.get((identity, target))
        if loading is None or (code := loading.code()) is None:
            code, engine = _load(identity, target, build)
            _loaded[identity, target] = _Loading(weakref.ref(code), engine)
        return code


def unload_unused() -> None:
    with _lock:
        _unload_unused()


def _unload_unused() -> None:
    """Free the code that nothing refers to.

    This runs under the lock, and not in a finaliser, which could enter LLVM while the process
    forks.
    """
    for key in [key for key, loading in _loaded.items() if loading.code() is None]:
        _loaded.pop(key).engine.close()


def _load(
    identity: str, target: Target, build: Build
) -> tuple[LoadedCode, "binding.ExecutionEngine"]:
    key = hashlib.sha256(f"{identity} {target} {generator_digest()}".encode()).hexdigest()
    symbol = f"strida_{key}"
    entry = None if settings.debug_level() >= settings.DEBUG_SOURCE else cache.read(key)
    if entry is None:
        start = time.perf_counter()
        module, size_names = build(symbol)
        entry = json.dumps(size_names).encode() + b"\n" + object_code(module, target)
        elapsed = (time.perf_counter() - start) * 1e3
        _debug(settings.DEBUG_TIMINGS, lambda: f"strida: compiled in {elapsed:.0f} ms: {identity}")
        cache.write(key, entry)
    names, code = entry.split(b"\n", 1)
    engine = _new_engine()
    engine.add_object_file(llvm().ObjectFileRef.from_data(code))
    engine.finalize_object()
    return LoadedCode(engine.get_function_address(symbol), json.loads(names)), engine


def object_code(module: Module, target: Target) -> bytes:
    source = print_module(module, target)
    _debug(settings.DEBUG_SOURCE, lambda: source)
    machine = _machine(target)
    # A context of its own, since a context never frees the constants made in it.
    with llvm().create_context() as context, llvm().parse_assembly(source, context) as parsed:
        parsed.verify()
        parsed.data_layout = str(machine.target_data)
        _tidy(parsed, machine)
        _debug(settings.DEBUG_ASSEMBLY, lambda: machine.emit_assembly(parsed.clone()))
        return bytes(machine.emit_object(parsed))


def _tidy(module: "binding.ModuleRef", machine: "binding.TargetMachine") -> None:
    """Run a few cheap LLVM passes. Generators vectorise, unroll and hoist for themselves."""
    passes = llvm().create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm().create_pass_builder(machine, llvm().create_pipeline_tuning_options()))


@functools.cache
def _llvm_target(triple: str) -> "binding.Target":
    llvm().initialize_all_targets()
    llvm().initialize_all_asmprinters()
    return llvm().Target.from_triple(triple)


@functools.cache
def _machine(target: Target) -> "binding.TargetMachine":
    features = [f"+{name}" for name in target.features]
    if target.is_x86:
        # A virtual machine may hide features that its processor's name implies.
        features[:0] = [f"-{name}" for name, on in llvm().get_host_cpu_features().items() if not on]
    return _llvm_target(target.triple).create_target_machine(
        target.processor, ",".join(features), opt=2, reloc="pic", codemodel="small", jit=True
    )


def _new_engine() -> "binding.ExecutionEngine":
    """An engine that only links finished object code, so its machine needs no features."""
    machine = _llvm_target(host().triple).create_target_machine(jit=True)
    # llvmlite's memory manager keeps code and constants close, as the small code model needs.
    return llvm().create_mcjit_compiler(llvm().parse_assembly(""), machine, use_lmm=True)


@functools.cache
def generator_digest() -> str:
    """All that machine code depends on, beside its kernel's configuration and its target."""
    versions = f"{llvmlite.__version__} {llvm().llvm_version_info}"
    return f"{versions} {host()} {cache.source_digest('backends/cpu')}"


def _debug(level: int, text: Callable[[], str]) -> None:
    if settings.debug_level() >= level:
        print(text(), file=sys.stderr)
