"""Functions that are traced and compiled when they are first called."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload
from weakref import WeakValueDictionary

from strida import compiler
from strida.compiler.ir import Function
from strida.core import shapes
from strida.core.cache import Cache
from strida.core.device import AnyArray, Device, DeviceArray
from strida.core.dims import Scope, has_dims
from strida.core.dims.expressions import symbol
from strida.core.dims.substitution import substituted
from strida.core.dims.text import values_as_text
from strida.core.dtypes import PYTHON_NUMBERS, Array
from strida.core.errors import ArgumentError, DTypeError, ShapeError, TracingError, blame
from strida.core.spec import Spec
from strida.core.variants import Variants
from strida.functions.views import broadcast_to
from strida.tensor.devices import CPU
from strida.tensor.on_device import only_device
from strida.tensor.stored import from_device
from strida.tensor.symbolic import any_symbolic, is_tracing, tracing
from strida.tensor.tensor import ArrayLike, Tensor, as_array, as_tensor, wrap
from strida.transforms import trees
from strida.transforms.arguments import FROZEN, INPUT_ROLES, NUMBER, CallArguments
from strida.transforms.captures import Captures
from strida.transforms.fingerprints import fingerprint, refusing_draws
from strida.transforms.integers import IntegerLog
from strida.transforms.program import CompiledGraph
from strida.transforms.recorder import Constants, Recorder, TracedNumber

__all__ = ["elementwise", "jit"]

# A specialisation takes about 2 KiB for each node, so a large function keeps fewer.
MOST_SPECIALISATIONS, FEWEST_SPECIALISATIONS, MOST_REMEMBERED_NODES = 256, 8, 25_000
MOST_GENERIC = 32

P = ParamSpec("P")
R = TypeVar("R")


class _Specialisation(NamedTuple):
    """The function as it was traced and compiled for one signature."""

    function: Function
    compiled: "compiler.CompiledFunction | compiler.GenericFunction"
    structure: trees.Structure
    results: list[object]  # The leaves, with `_COMPUTED` where the program gives one.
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

    def __init__(
        self, f: Callable[P, R], static_argnames: str | Iterable[str], tune: bool, dynamic: bool
    ) -> None:
        functools.update_wrapper(self, f, updated=())
        self._tune, self._is_dynamic = tune, dynamic
        self._static_names = (
            {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
        )
        self._static_positions = _positions(f, self._static_names) if self._static_names else set()
        self._specialisations: Cache[Hashable, _Specialisation] = Cache(MOST_SPECIALISATIONS, _cost)
        # With `dynamic`, one signature has several only where the function's code has guards.
        self._generic: Cache[Hashable, Variants[_Specialisation]] = Cache(MOST_GENERIC)
        self._constants: Constants = WeakValueDictionary()
        # The first values of the arrays that f captures, and of those in static objects.
        self._captures = Captures(self._constants)
        self._frozen: WeakValueDictionary[Hashable, Captures] = WeakValueDictionary()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *positional: P.args, **named: P.kwargs) -> R:
        arguments = self._arguments(positional, named)
        if is_tracing() or any_symbolic(arguments.leaves):
            # It becomes part of the outer trace, and still gets tensors that it cannot write to.
            positional, named = trees.unflatten(arguments.structure, arguments.read_only_leaves())
            return self.__wrapped__(*positional, **named)
        entry, inputs = self._specialised(arguments)
        if entry.integers.needs_check and not entry.integers.is_exact(arguments.leaves):
            # As static values, the ints have their arithmetic done by Python.
            arguments.freeze(entry.integers.arguments)
            entry, inputs = self._specialised(arguments)
        device = entry.compiled.device
        tensor = wrap if device is CPU else functools.partial(from_device, device)
        results = map(tensor, entry.compiled.run(inputs))
        if entry.structure is None and entry.results[0] is _COMPUTED:
            return next(results)  # type: ignore[return-value]
        filled = [next(results) if leaf is _COMPUTED else leaf for leaf in entry.results]
        if self._is_dynamic and has_dims(entry.results):
            filled = _with_numbers(filled, entry, inputs)
        result: R = trees.unflatten(entry.structure, filled)
        return result

    def program(self, /, *positional: P.args, **named: P.kwargs) -> CompiledGraph:
        """The program for these arguments, to profile or to save.

        Its inputs are named after the parameters, as in `params['w']`, and its outputs `result`.
        """
        arguments = self._arguments(positional, named)
        entry, _ = self._specialised(arguments)
        results = zip(trees.paths(entry.structure, "result"), entry.results, strict=True)
        outputs = [path for path, leaf in results if leaf is _COMPUTED]
        return CompiledGraph(entry.function, self._input_names(arguments), outputs, entry.compiled)

    def _input_names(self, arguments: CallArguments) -> list[str]:
        positional, named = trees.unflatten(arguments.structure, arguments.leaves)
        names = [*_positional_names(self.__wrapped__, len(positional)), *map(str, named)]
        parts = [trees.flatten(value)[1] for value in (*positional, *named.values())]
        paths = [path for pair in zip(parts, names, strict=True) for path in trees.paths(*pair)]
        return [paths[n] for n, role in enumerate(arguments.roles) if role in INPUT_ROLES]

    def _arguments(self, positional: tuple[object, ...], named: dict[str, object]) -> CallArguments:
        arguments = CallArguments(positional, named)
        if self._static_names:
            start = 0
            for key, value in (*enumerate(positional), *named.items()):
                stop = start + len(trees.flatten(value)[0])
                if key in self._static_positions or key in self._static_names:
                    arguments.freeze(range(start, stop))
                start = stop
        return arguments

    def _specialised(
        self, arguments: CallArguments
    ) -> tuple[_Specialisation, list[Array | DeviceArray]]:
        """The specialisation for these arguments, and its inputs."""
        device = arguments.device()
        signature, inputs = arguments.split(device, self._is_dynamic)
        if self._is_dynamic:
            entry = self._generic_for(signature, arguments, inputs, device)
        elif (known := self._specialisations.get(signature)) is not None:
            entry = known
        else:
            specs = [Spec(x.shape, x.dtype) for x in inputs]
            trace = functools.partial(self._trace, arguments, specs, device)
            entry = self._specialisations.get_or_make(signature, trace)
        return entry, inputs if entry.compiled.device is device else _moved(inputs, entry)

    def _generic_for(
        self, signature: Hashable, arguments: CallArguments, inputs: list[AnyArray], device: Device
    ) -> _Specialisation:
        variants = self._generic.get(signature)
        if variants is None:
            variants = self._generic.get_or_make(signature, lambda: Variants(MOST_GENERIC))

        def if_compiled(entry: Any) -> _Specialisation | None:
            return entry if entry.compiled.find(inputs) else None

        def if_fitting(entry: _Specialisation) -> _Specialisation | None:
            with suppress(ShapeError):  # If the shapes are at fault, a new trace says how.
                entry.compiled.for_inputs(inputs)
                return entry
            return None

        trace = functools.partial(self._trace_generic, arguments, inputs, device)
        return variants.find(if_compiled) or variants.find_or_make(if_fitting, trace)

    def _trace_generic(
        self, arguments: CallArguments, inputs: list[AnyArray], device: Device
    ) -> _Specialisation:
        """Each extent is a symbol of its own, such as `x_0`."""
        scope, specs = Scope(is_replayed=True), []
        for name, x in zip(self._input_names(arguments), inputs, strict=True):
            shape = [symbol(scope, f"{name}_{axis}", n) for axis, n in enumerate(x.shape)]
            specs.append(Spec(tuple(shape), x.dtype))
        try:
            entry = self._trace(arguments, specs, device, scope)
        except ShapeError as error:
            error.args = (f"{error} ({values_as_text(scope)})",)
            raise
        entry.compiled.for_inputs(inputs)
        return entry

    def _trace(
        self,
        arguments: CallArguments,
        specs: list[Spec],
        device: Device,
        scope: Scope | None = None,
    ) -> _Specialisation:
        recorder, integers = Recorder(device, constants=self._constants, scope=scope), IntegerLog()
        traced = _traced_leaves(arguments, specs, recorder, integers)
        statics = arguments.static_objects()
        key = tuple([(n, fingerprint(x, arguments.roles[n] == FROZEN)) for n, x in statics.items()])
        frozen = self._frozen.setdefault(key, Captures(self._constants))
        with (
            self._captures.as_first_read(self.__wrapped__, self.__wrapped__) as f,
            frozen.as_first_read(statics, f) as stand_ins,
            refusing_draws(statics),
            tracing(recorder),
        ):
            leaves = [stand_ins.get(n, x) for n, x in enumerate(traced)]
            positional, named = trees.unflatten(arguments.structure, leaves)
            results, structure = trees.flatten(f(*positional, **named))
            _refuse_hidden_arrays(results)
            with blame("jit"):
                function = recorder.function([leaf for leaf in results if trees.is_array(leaf)])
        device = _device_with(recorder.homes_of_constants, device, specs)
        compiled = (
            compiler.CompiledFunction(function, device, tune=self._tune)
            if scope is None
            else compiler.GenericFunction(function, scope, device, tune=self._tune)
        )
        marked = [_COMPUTED if trees.is_array(leaf) else leaf for leaf in results]
        return _Specialisation(function, compiled, structure, marked, integers, frozen)


def _moved(inputs: list[AnyArray], entry: _Specialisation) -> list[AnyArray]:
    """Single numbers follow the captured tensors to their device."""
    return [entry.compiled.device.from_host(as_array(x)) for x in inputs]


def _with_numbers(results: list[object], entry: Any, inputs: list[AnyArray]) -> list[object]:
    """A function may return an extent, and its caller gets an int."""
    return substituted(results, entry.compiled.point_at([x.shape for x in inputs]))


def _traced_leaves(
    arguments: CallArguments, specs: list[Spec], recorder: Recorder, integers: IntegerLog
) -> list[object]:
    """The leaves, with a traced value in place of each run-time input."""
    leaves: list[object] = list(arguments.leaves)
    positions = [n for n, role in enumerate(arguments.roles) if role in INPUT_ROLES]
    for position, spec in zip(positions, specs, strict=True):
        traced = recorder.input(spec, is_weak=arguments.roles[position] == NUMBER)
        if isinstance(traced, TracedNumber) and type(leaves[position]) is int:
            traced.origin = integers.argument(position)
        leaves[position] = traced
    return leaves


def _refuse_hidden_arrays(results: Sequence[object]) -> None:
    for leaf in filter(trees.hides_arrays, results):
        raise TracingError(
            f"jit: a result is a {type(leaf).__name__} with arrays in it, which jit cannot follow; "
            "make it a dataclass or a dict"
        )


def _device_with(captured: set[Device], device: Device, inputs: list[Spec]) -> Device:
    """Arrays that a function reaches on a GPU count toward its device as its arguments do."""
    is_chosen = device is not CPU or any(spec.shape for spec in inputs)
    with blame("jit"):
        return only_device(captured | {device} if is_chosen else captured)


def _positional_names(f: Callable[..., object], count: int) -> list[str]:
    parameters = inspect.signature(f).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[n] if n < len(names) else f"args[{n - len(names)}]" for n in range(count)]


def _positions(f: Callable[..., object], names: set[str]) -> set[int]:
    parameters = inspect.signature(f).parameters
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    if (unknown := names - set(parameters)) and not takes_any:
        raise ArgumentError(
            f"jit: static_argnames has {sorted(unknown)}, but the parameters are {list(parameters)}"
        )
    return {n for n, name in enumerate(_positional_names(f, len(parameters))) if name in names}


@overload
def jit(
    f: Callable[P, R],
    *,
    static_argnames: str | Sequence[str] = (),
    tune: bool = False,
    dynamic: bool = False,
) -> Jitted[P, R]: ...
@overload
def jit(
    *, static_argnames: str | Sequence[str] = (), tune: bool = False, dynamic: bool = False
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    f: Callable[P, R] | None = None,
    *,
    static_argnames: str | Sequence[str] = (),
    tune: bool = False,
    dynamic: bool = False,
) -> Jitted[P, R] | Callable[[Callable[P, R]], Jitted[P, R]]:
    """f, compiled once for each combination of shapes, types and static arguments.

    Arrays, ints and floats are run-time inputs. All else is static, as is whatever
    `static_argnames` names. What f reaches in other ways is read once, for all shapes.

    With `dynamic`, one trace serves all shapes of the same ranks, and f sees symbolic extents.
    """
    if f is None:
        return lambda f: jit(f, static_argnames=static_argnames, tune=tune, dynamic=dynamic)
    if not callable(f):
        raise DTypeError(f"jit: it takes a function, not a {type(f).__name__}")
    if not isinstance(static_argnames, Iterable):
        raise DTypeError(f"jit: static_argnames takes names, not {static_argnames!r}")
    return Jitted(f, static_argnames, tune, bool(dynamic))


def elementwise(f: Callable[..., ArrayLike | tuple[ArrayLike, ...]]) -> Callable[..., Tensor]:
    """f over any number of arrays, which broadcast, as one compiled loop.

    f is written for single numbers, with operators and strida's functions; `where` replaces `if`.
    """

    @jit
    def compiled(*inputs: object, **options: object) -> Tensor | tuple[Tensor, ...]:
        with blame("elementwise"):
            shape = shapes.broadcast(*(x.shape for x in inputs if isinstance(x, Tensor)))
        result = f(*inputs, **options)
        if isinstance(result, tuple):
            return tuple(broadcast_to(part, shape) for part in result)
        return broadcast_to(result, shape)

    @functools.wraps(f)
    def mapped(*arrays: ArrayLike, **options: object) -> Any:
        return compiled(
            *[x if type(x) in PYTHON_NUMBERS else as_tensor(x) for x in arrays], **options
        )

    return mapped
