"""Functions that are traced and compiled when they are first called."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload
from weakref import WeakValueDictionary

import numpy as np

from strida import compiler
from strida.compiler.ir import Function
from strida.core import shapes
from strida.core.cache import Cache
from strida.core.device import Device
from strida.core.dtypes import FLOAT32, FLOAT64, INT64, PYTHON_NUMBERS, Array
from strida.core.errors import ArgumentError, DTypeError, TracingError, blame
from strida.core.spec import Spec
from strida.functions.views import broadcast_to
from strida.tensor.devices import CPU
from strida.tensor.on_device import any_stored, common_device, on_device, only_device
from strida.tensor.stored import from_device
from strida.tensor.symbolic import Symbolic, any_symbolic, is_tracing, tracing
from strida.tensor.tensor import Tensor, as_array, as_tensor, wrap
from strida.transforms import objects, trees
from strida.transforms.captures import Captures
from strida.transforms.fingerprints import fingerprint
from strida.transforms.integers import IntegerLog
from strida.transforms.program import CompiledGraph
from strida.transforms.recorder import Constants, Recorder

__all__ = ["elementwise", "jit"]

# A specialisation takes about 2 KiB for each node, so a large function keeps fewer.
MOST_SPECIALISATIONS, FEWEST_SPECIALISATIONS, MOST_REMEMBERED_NODES = 256, 8, 25_000
WEAK = (int, float, complex)
STATIC, ARRAY, NUMBER = range(3)

P = ParamSpec("P")
R = TypeVar("R")


class _Specialisation(NamedTuple):
    function: Function
    compiled: "compiler.CompiledFunction"
    structure: trees.Structure
    results: list[Any]  # The leaves, with `_COMPUTED` where the program gives one.
    integers: IntegerLog
    frozen: Captures  # The arrays in its static arguments.


_COMPUTED = object()


def _cost(entry: _Specialisation) -> float:
    """How many small ones it counts for."""
    cost = MOST_SPECIALISATIONS * len(entry.function.nodes) / MOST_REMEMBERED_NODES
    return min(max(cost, 1), MOST_SPECIALISATIONS / FEWEST_SPECIALISATIONS)


class Jitted(Generic[P, R]):
    """What `jit` returns. It is called as the function is."""

    __wrapped__: Callable[..., R]

    def __init__(self, f: Callable[P, R], static_argnames: str | Iterable[str], tune: bool) -> None:
        functools.update_wrapper(self, f, updated=())
        self._tune = tune
        self._static_names = (
            {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
        )
        self._static_positions = _positions(f, self._static_names) if self._static_names else set()
        self._specialisations: Cache[Any, _Specialisation] = Cache(MOST_SPECIALISATIONS, _cost)
        self._constants: Constants = WeakValueDictionary()
        self._captures = Captures(self._constants)
        self._frozen: WeakValueDictionary[Hashable, Captures] = WeakValueDictionary()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *arguments: P.args, **options: P.kwargs) -> R:
        leaves, structure, fixed = self._flatten(arguments, options)
        if is_tracing() or any_symbolic(leaves):
            # It becomes part of the outer trace, and still gets tensors that it cannot write to.
            given = [x if n in fixed else _read_only(x) for n, x in enumerate(leaves)]
            arguments, options = trees.unflatten(structure, given)
            return self.__wrapped__(*arguments, **options)
        entry, arrays = self._specialised(leaves, structure, fixed)
        if entry.integers.needs_check and not entry.integers.is_exact(leaves):
            # As static values, they have their arithmetic done by Python.
            entry, arrays = self._specialised(
                leaves, structure, fixed.union(entry.integers.arguments)
            )
        device = entry.compiled.device
        tensor = wrap if device is CPU else functools.partial(from_device, device)
        results = map(tensor, entry.compiled.run(arrays))
        if entry.structure is None and entry.results[0] is _COMPUTED:
            return next(results)  # type: ignore[return-value]
        filled = [next(results) if leaf is _COMPUTED else leaf for leaf in entry.results]
        result: R = trees.unflatten(entry.structure, filled)
        return result

    def program(self, *arguments: P.args, **options: P.kwargs) -> CompiledGraph:
        """The program for these arguments, to profile or to save.

        Its inputs are named after the parameters, as in `params['w']`, and its outputs `result`.
        """
        leaves, structure, fixed = self._flatten(arguments, options)
        entry, _ = self._specialised(leaves, structure, fixed)
        names = [*_positional_names(self.__wrapped__, len(arguments)), *map(str, options)]
        parts = [trees.flatten(value)[1] for value in (*arguments, *options.values())]
        paths = [path for pair in zip(parts, names, strict=True) for path in trees.paths(*pair)]
        inputs = [paths[n] for n, leaf in enumerate(leaves) if _role(leaf, n in fixed) != STATIC]
        results = zip(trees.paths(entry.structure, "result"), entry.results, strict=True)
        outputs = [path for path, leaf in results if leaf is _COMPUTED]
        return CompiledGraph(entry.function, inputs, outputs, entry.compiled)

    def _flatten(
        self, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[list[Any], trees.Structure, set[int]]:
        """Also gives the positions of the leaves that belong to static arguments."""
        leaves, structure = trees.flatten((arguments, options))
        fixed: set[int] = set()
        if self._static_names:
            start = 0
            for key, value in (*enumerate(arguments), *options.items()):
                stop = start + len(trees.flatten(value)[0])
                if key in self._static_positions or key in self._static_names:
                    fixed.update(range(start, stop))
                start = stop
        return leaves, structure, fixed

    def _specialised(
        self, leaves: list[Any], structure: trees.Structure, fixed: set[int]
    ) -> tuple[_Specialisation, list[Any]]:
        device = _device_of(leaves, fixed) if any_stored(leaves) else CPU
        arrays, key = [], [structure, device]
        for position, leaf in enumerate(leaves):
            role = _role(leaf, position in fixed)
            if role == STATIC:
                key.append(_static_key(leaf, position in fixed))
                continue
            array = leaf if role == ARRAY else _as_input(leaf, device)
            array = as_array(array) if device is CPU else on_device(as_tensor(array), device)
            arrays.append(array)
            key.append((role, array.shape, array.dtype))
        entry = self._specialisations.get(signature := tuple(key))
        if entry is None:
            trace = functools.partial(self._trace, leaves, structure, fixed, arrays, device)
            entry = self._specialisations.get_or_make(signature, trace)
        if entry.compiled.device is not device:
            arrays = list(map(entry.compiled.device.from_host, arrays))
        return entry, arrays

    def _trace(
        self,
        leaves: list[Any],
        structure: trees.Structure,
        fixed: set[int],
        arrays: list[Any],
        device: Device,
    ) -> _Specialisation:
        recorder, integers = Recorder(device, constants=self._constants), IntegerLog()
        traced = _traced(recorder, integers, leaves, fixed, arrays)
        held = {
            n: x
            for n, x in enumerate(leaves)
            if _role(x, n in fixed) == STATIC and type(x) not in objects.ATOMS
        }
        key = tuple([(n, fingerprint(x, freezes=True)) for n, x in held.items()])
        frozen = self._frozen.setdefault(key, Captures(self._constants))
        with (
            self._captures.as_first_read(self.__wrapped__, self.__wrapped__) as f,
            frozen.as_first_read(held, f) as stand_ins,
            tracing(recorder),
        ):
            given = [stand_ins.get(n, x) for n, x in enumerate(traced)]
            arguments, options = trees.unflatten(structure, given)
            results, result_structure = trees.flatten(f(*arguments, **options))
            _refuse_hidden_arrays(results)
            with blame("jit"):
                function = recorder.function([leaf for leaf in results if trees.is_array(leaf)])
        device = _device_with(recorder.homes_of_constants, device, arrays)
        compiled = compiler.CompiledFunction(function, device, optimize=True, tune=self._tune)
        marked = [_COMPUTED if trees.is_array(leaf) else leaf for leaf in results]
        return _Specialisation(function, compiled, result_structure, marked, integers, frozen)


def _traced(
    recorder: Recorder, integers: IntegerLog, leaves: list[Any], fixed: set[int], arrays: list[Any]
) -> list[Any]:
    """The leaves, with a traced value for each run-time input."""
    traced, specs = list(leaves), (Spec(array.shape, array.dtype) for array in arrays)
    for position, leaf in enumerate(leaves):
        if (role := _role(leaf, position in fixed)) != STATIC:
            traced[position] = recorder.input(next(specs), is_weak=role == NUMBER)
            if type(leaf) is int:
                traced[position].origin = integers.argument(position)
    return traced


def _static_key(leaf: Any, is_fixed: bool) -> Hashable:
    if type(leaf).__hash__ is None:
        raise DTypeError(
            "jit: an argument that is static, or is not an array, must be hashable, and a "
            f"{type(leaf).__name__} is not"
        )
    return fingerprint(leaf, freezes=is_fixed)


def _role(leaf: Any, is_fixed: bool) -> int:
    if is_fixed:
        return STATIC
    kind = type(leaf)
    if kind is Tensor or kind is np.ndarray:
        return ARRAY
    return NUMBER if kind in WEAK else ARRAY if trees.is_array(leaf) else STATIC


def _read_only(leaf: Any) -> Any:
    is_concrete = trees.is_array(leaf) and not isinstance(leaf, Symbolic)
    return broadcast_to(tensor := as_tensor(leaf), tensor.shape) if is_concrete else leaf


def _refuse_hidden_arrays(results: Sequence[Any]) -> None:
    for leaf in filter(trees.hides_arrays, results):
        raise TracingError(
            f"jit: a result is a {type(leaf).__name__} with arrays in it, which jit cannot follow; "
            "make it a dataclass or a dict"
        )


def _device_of(leaves: list[Any], fixed: set[int]) -> Device:
    with blame("jit"):
        return common_device([x for n, x in enumerate(leaves) if _role(x, n in fixed) == ARRAY])


def _device_with(captured: set[Device], device: Device, arrays: list[Any]) -> Device:
    """Arrays that a function reaches on a GPU count toward its device as its arguments do."""
    is_chosen = device is not CPU or any(array.shape for array in arrays)
    with blame("jit"):
        return only_device(captured | {device} if is_chosen else captured)


def _as_input(number: Any, device: Device) -> Array:
    if type(number) is float and not device.has_type(FLOAT64):
        return np.array(number, FLOAT32)
    try:
        return np.array(number, INT64 if type(number) is int else None)
    except OverflowError:
        raise DTypeError(f"jit: {number} does not fit int64; name it in static_argnames") from None


def _positional_names(f: Callable[..., Any], count: int) -> list[str]:
    parameters = inspect.signature(f).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[n] if n < len(names) else f"args[{n - len(names)}]" for n in range(count)]


def _positions(f: Callable[..., Any], names: set[str]) -> set[int]:
    parameters = inspect.signature(f).parameters
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    if (unknown := names - set(parameters)) and not takes_any:
        raise ArgumentError(
            f"jit: static_argnames has {sorted(unknown)}, but the parameters are {list(parameters)}"
        )
    return {n for n, name in enumerate(_positional_names(f, len(parameters))) if name in names}


@overload
def jit(
    f: Callable[P, R], *, static_argnames: str | Sequence[str] = (), tune: bool = False
) -> Jitted[P, R]: ...
@overload
def jit(
    *, static_argnames: str | Sequence[str] = (), tune: bool = False
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    f: Callable[P, R] | None = None,
    *,
    static_argnames: str | Sequence[str] = (),
    tune: bool = False,
) -> Jitted[P, R] | Callable[[Callable[P, R]], Jitted[P, R]]:
    """f, compiled once for each combination of shapes, types and static arguments.

    Arrays, ints and floats are run-time inputs. All else is static, as is whatever
    `static_argnames` names. Arrays that f reaches in other ways are read once, for all shapes.
    """
    if f is None:
        return lambda f: jit(f, static_argnames=static_argnames, tune=tune)
    if not callable(f):
        raise DTypeError(f"jit: it takes a function, not a {type(f).__name__}")
    if not isinstance(static_argnames, Iterable):
        raise DTypeError(f"jit: static_argnames takes names, not {static_argnames!r}")
    return Jitted(f, static_argnames, tune)


def elementwise(f: Callable[..., Any]) -> Callable[..., Tensor]:
    """f over any number of arrays, which broadcast, as one compiled loop.

    f is written for single numbers, with operators and strida's functions; `where` replaces `if`.
    """

    @jit
    def compiled(*inputs: Any, **options: Any) -> Any:
        with blame("elementwise"):
            shape = shapes.broadcast(*(x.shape for x in inputs if isinstance(x, Tensor)))
        result = f(*inputs, **options)
        if isinstance(result, tuple):
            return tuple(broadcast_to(part, shape) for part in result)
        return broadcast_to(result, shape)

    @functools.wraps(f)
    def mapped(*arrays: Any, **options: Any) -> Any:
        return compiled(
            *[x if type(x) in PYTHON_NUMBERS else as_tensor(x) for x in arrays], **options
        )

    return mapped
