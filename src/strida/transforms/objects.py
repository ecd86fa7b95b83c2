"""What `jit` can see of a Python object without running any of its code."""

import dis
import functools
import sys
from array import ArrayType
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CodeType,
    EllipsisType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)

from strida.core.dims import Expression

BUFFERS = (memoryview, bytearray, ArrayType)
ATOMS = frozenset({bool, int, float, complex, str, bytes, range, NoneType, EllipsisType})
# The objects of these packages change all the time and reach much of the process, but hold nothing
# to compute with.
PLUMBING = frozenset([
    "_io", "asyncio", "concurrent", "logging", "multiprocessing", "pathlib", "queue", "threading",
    "typing",
])  # fmt: skip
# Attributes that built-in types keep outside `__dict__`.
_BUILT_IN_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    BuiltinMethodType: ("__self__",),
    FunctionType: ("__defaults__", "__kwdefaults__"),
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    slice: ("start", "stop", "step"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def is_array(leaf: object) -> bool:
    kind = type(leaf)
    has_array = hasattr(kind, "__array__") and not issubclass(kind, Expression)
    return has_array or issubclass(kind, BUFFERS) or hasattr(kind, "__dlpack__")


def package_of(value: object) -> str:
    """The top-level package that defines a module, function or class, or an object's class."""
    if isinstance(value, ModuleType):
        name = value.__name__
    elif isinstance(value, FunctionType):
        name = value.__globals__.get("__name__", "")  # A decorator may have changed `__module__`.
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    return str(name).partition(".")[0]


@functools.lru_cache(1024)
def is_library(package: str) -> bool:
    """Whether it is strida, came with Python, or was installed."""
    if package == "strida" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and ("site-packages" in file or "dist-packages" in file)


def attributes(value: object) -> dict[str, object]:
    """The attributes in its `__dict__` and its slots, by name."""
    kind: type = type(value)
    found = dict(vars(value)) if kind.__dictoffset__ else {}
    for name in _slot_names(kind):
        with suppress(AttributeError):  # The slot is empty.
            found[name] = getattr(value, name)
    return found


@functools.lru_cache(1024)
def _slot_names(kind: type) -> list[str]:
    names = [name for base in kind.__mro__ for name in _BUILT_IN_ATTRIBUTES.get(base, ())]
    for members in map(vars, kind.__mro__):
        if "__slots__" in members:
            names += [name for name, x in members.items() if type(x) is MemberDescriptorType]
    return names


def closure(f: FunctionType) -> dict[str, object]:
    """The variables that it reads from the functions around it."""
    found = {}
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not bound.
            found[name] = cell.cell_contents
    return found


def globals_read(f: FunctionType) -> dict[str, object]:
    """The variables of its module that it reads, or that a function inside it does."""
    table = f.__globals__
    return {name: table[name] for name in _global_names(f.__code__) if name in table}


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> list[str]:
    loads = (x for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _global_names(x)]
    return list(dict.fromkeys([*(x.argval for x in loads), *inner]))


def is_random_generator(value: object) -> bool:
    """Whether it is one of Python's, NumPy's or PyTorch's, none of which this imports."""
    return any(
        base.__name__ in ("BitGenerator", "Generator", "Random", "RandomState")
        and package_of(base) in ("numpy", "random", "torch")
        for base in type(value).__mro__
    )
