"""Integer and real expressions over symbolic extents."""

import math
import operator
import sys
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from strida.core import settings
from strida.core.dims import bounds, polynomials
from strida.core.dims.operations import FUNCTIONS, REAL_SOURCES
from strida.core.dims.polynomials import Polynomial
from strida.core.dims.scope import Guard, Scope
from strida.core.dims.text import as_text, caller, names_in
from strida.core.errors import TracingError

LARGEST_SYMBOL = 2**63 - 1

# While this is set, expressions are hashed and compared as objects. See `substitution.Form`.
COMPARES_FORMS: ContextVar[bool] = ContextVar("compares_forms", default=False)


def _method(op: str, function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    """A binary operator. NumPy's arrays need a number, and any other type has its own say.

    So do NumPy's scalars in a user's arithmetic, whose result has their type.
    """
    is_arithmetic = op not in ("lt", "gt", "le", "ge", "eq")

    def method(self: "Expression", other: Any) -> Any:
        if type(other) not in _OPERAND_TYPES:
            keeps_type = is_arithmetic and isinstance(other, np.generic) and self.scope.is_replayed
            if keeps_type or isinstance(other, np.ndarray):
                operands = (
                    (other, self.specialised()) if is_reflected else (self.specialised(), other)
                )
                return getattr(operator, f"__{op}__")(*operands)
            if not isinstance(other, int | float | np.integer | np.floating):
                return NotImplemented
            other = float(other) if isinstance(other, float | np.floating) else int(other)
        return function(other, self) if is_reflected else function(self, other)

    return method


def _arithmetic(op: str) -> tuple[Any, Any]:
    def function(a: Any, b: Any) -> Any:
        if op == "pow" and type(b) is Dim:
            return a ** b.specialised()
        if op == "pow" and type(b) is float and a < 0:  # The result may be complex.
            return a.specialised() ** b
        return apply(op, a, b)

    usual, reflected = _method(op, function), _method(op, function, is_reflected=True)
    if op not in ("add", "sub", "mul"):
        return usual, reflected

    # Most of a trace's arithmetic is of these kinds, with an int, and has been done before.
    def with_int(self: "Expression", other: Any) -> Any:
        known = self.scope.interned.get((op, self.key, other)) if type(other) is int else None
        return usual(self, other) if known is None else known

    return with_int, reflected if op == "sub" else with_int


class Expression:
    """An operation on numbers and older expressions. Python's operators make new ones."""

    __slots__ = ("dependencies", "key", "number", "op", "operands", "scope", "terms")
    __array_priority__ = 1  # NumPy's operators then leave the work to its reflected ones.

    def __init__(self, scope: Scope, op: str, operands: tuple[Any, ...]) -> None:
        self.scope, self.op, self.operands, self.number = scope, op, operands, next(scope.numbers)
        self.key = (self.number,)  # It stands for the expression in tables, and equals no number.
        self.terms: Polynomial = {self.key: 1}
        self.dependencies = [x for x in operands if isinstance(x, Expression)]
        scope.expressions[self.number] = self

    @property
    def value(self) -> Any:
        """For the extents in hand. Reading it records no guard."""
        return self.scope.visit.value_of(self)

    def specialised(self) -> Any:
        """Its value, with a guard that no other value passes."""
        if self.scope.is_named:
            raise TracingError(
                f"it needs a number, but {self} is an extent that each run may change"
            )
        if settings.debug_level() >= settings.DEBUG_TIMINGS:
            print(f"strida: {self} is fixed at {self.value} by {caller()}", file=sys.stderr)
        _is_equal(self, value := self.value)
        return value

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __truediv__, __rtruediv__ = _arithmetic("truediv")
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv")
    __mod__, __rmod__ = _arithmetic("mod")
    __pow__, __rpow__ = _arithmetic("pow")
    __lt__ = _method("lt", lambda a, b: _is_less(a, b))
    __gt__ = _method("gt", lambda a, b: _is_less(b, a))
    __le__ = _method("le", lambda a, b: _is_at_most(a, b))
    __ge__ = _method("ge", lambda a, b: _is_at_most(b, a))
    _equals = _method("eq", lambda a, b: _is_equal(a, b))

    def __eq__(self, other: object) -> Any:
        if self is other or COMPARES_FORMS.get():
            return self is other
        if isinstance(other, Expression) and other.scope is not self.scope:  # A cache kept it.
            return self.specialised() == other.specialised()
        return names_in([self]) == (other,) if isinstance(other, str) else self._equals(other)

    def __hash__(self) -> int:
        """A set that does not find it has not compared it, so a hash must specialise."""
        return self.number if COMPARES_FORMS.get() else hash(self.specialised())

    def __bool__(self) -> bool:
        return not _is_equal(self, 0)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __floor__(self) -> Any:
        return apply("floor", self)

    def __ceil__(self) -> Any:
        return -apply("floor", -self)

    def __trunc__(self) -> Any:
        if type(self) is Dim:
            return self
        return math.ceil(self) if self < 0 else math.floor(self)

    def __round__(self, digits: int | None = None) -> Any:
        return self if type(self) is Dim and digits is None else round(self.specialised(), digits)

    def __int__(self) -> int:
        return int(self.specialised())

    def __float__(self) -> float:
        return float(self.specialised())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.specialised(), dtype)

    def __repr__(self) -> str:
        return as_text(self)

    def __format__(self, specification: str) -> str:
        return format(self.specialised(), specification) if specification else repr(self)

    def __reduce__(self) -> tuple[object, ...]:
        """Its scope adopts it, and so must be in the same pickle."""
        fields = self.number, self.op, self.operands, self.terms, self.dependencies
        return _unpickled, (type(self), *fields, *(bounds.of(self) if type(self) is Dim else ()))

    def __copy__(self) -> "Expression":
        return self

    def __deepcopy__(self, memo: object) -> "Expression":
        return self


class Real(Expression):
    """A float64 that is computed from extents, such as `1 / n`."""

    __slots__ = ()


class _Scaled(NamedTuple):
    """factor * base + offset. Guards are on the base, so that many comparisons share one."""

    base: "Dim"
    factor: int
    offset: int


class Dim(Expression):
    """An integer: a symbol, an operation, or a polynomial over those two kinds."""

    __slots__ = ("_scaled", "high", "low")

    def __init__(self, scope: Scope, op: str, operands: tuple[Any, ...], low: int, high: int):
        super().__init__(scope, op, operands)
        self.low, self.high = low, high  # Whatever the symbols are.
        self._scaled: _Scaled | None = None

    def __index__(self) -> int:
        return int(self.specialised())

    def __invert__(self) -> Any:
        return -1 - self

    def bit_length(self) -> int:
        """With a guard that all the values of this length pass."""
        length, magnitude = int(self.value).bit_length(), abs(self)
        is_in_range = (1 << length) // 2 <= magnitude < 1 << length
        assert is_in_range
        return length

    def __getattr__(self, name: str) -> Any:
        """The other methods of an int."""
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"an extent has no attribute {name!r}")
        return getattr(self.specialised(), name)

    @property
    def scaled(self) -> _Scaled:
        if self._scaled is None:
            variable = {term: factor for term, factor in self.terms.items() if term}
            factor = math.gcd(*variable.values())
            factor *= 1 if variable[polynomials.leading(variable)] > 0 else -1
            base = _polynomial(self.scope, {term: n // factor for term, n in variable.items()})
            self._scaled = _Scaled(base, factor, self.terms.get((), 0))
        return self._scaled


def _unpickled(kind: type[Any], number: int, *fields: Any) -> Any:
    x = object.__new__(kind)
    x.number, x.key = number, (number,)
    x.op, x.operands, x.terms, x.dependencies, *limits = fields
    if limits:
        (x.low, x.high), x._scaled = limits, None
    return x


def _on_values(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda *operands: function(*(x.specialised() if type(x) is Dim else x for x in operands))


for _name in ("and", "or", "xor", "lshift", "rshift"):
    _function = _on_values(getattr(operator, f"__{_name}__"))
    setattr(Dim, f"__{_name}__", _method(_name, _function))
    setattr(Dim, f"__r{_name}__", _method(_name, _function, is_reflected=True))

_INTEGER_TYPES = (int, Dim)
_OPERAND_TYPES = frozenset({int, float, Dim, Real})


def symbol(scope: Scope, name: str, value: int, low: int = 0) -> Any:
    """The symbol of this name. `value` and the least that it may be count only if it is new."""
    if name not in scope.symbols:
        made = Dim(scope, "symbol", (name,), low, LARGEST_SYMBOL)
        scope.home.point[made.number] = value
        scope.symbols.setdefault(name, made)
    return scope.symbols[name]


def value_of(number: int) -> int:
    """With no guard, so only for a choice that is right either way."""
    return number.value if isinstance(number, Expression) else number


def estimate(number: int) -> int:
    """For a choice that only affects speed, and must not become a condition of a replayed graph."""
    return number.value if isinstance(number, Dim) and number.scope.is_replayed else number


# Arithmetic that records no guard. Planners use it, so that their sizes hold for all extents.


def smaller(*numbers: int) -> int:
    return _reduced("min", min, numbers)


def larger(*numbers: int) -> int:
    return _reduced("max", max, numbers)


def less(a: int, b: int) -> int:
    """The condition a < b, as 1 or 0. Conditions combine by multiplication."""
    result: int = apply("less", a, b)
    return result


def choose(condition: int, if_true: int, if_false: int) -> int:
    result: int = apply("choose", condition, if_true, if_false)
    return result


def gcd(a: int, b: int) -> int:
    result: int = apply("gcd", a, b)
    return result


def _reduced(op: str, on_ints: Callable[..., int], numbers: tuple[int, ...]) -> int:
    if Dim not in map(type, numbers):
        return on_ints(numbers)
    result, *others = numbers
    for number in others:
        result = apply(op, result, number)
    return result


def apply(op: str, *operands: Any) -> Any:
    """One of `operations.SOURCES`, on numbers or expressions."""
    if Dim in (types := list(map(type, operands))) or Real in types:
        return _remembered(op, *operands)
    return FUNCTIONS[op](*operands)


# Building expressions


def _key(x: Any) -> Hashable:
    return x if type(x) is int else x.hex() if type(x) is float else x.key


def _remembered(op: str, *operands: Any) -> Any:
    """Layers repeat, and with them the arithmetic on their shapes."""
    if bool in map(type, operands):
        operands = tuple([int(x) if type(x) is bool else x for x in operands])
    scope, *others = [x.scope for x in operands if isinstance(x, Expression)]
    if others and others.count(scope) != len(others):
        raise TracingError("these symbolic extents belong to different graphs")
    if op in ("floordiv", "mod", "truediv") and not operands[1]:
        raise ZeroDivisionError("division by zero")
    key = (op, *map(_key, operands))
    if (known := scope.interned.get(key)) is None:
        known = scope.interned.setdefault(key, _built(scope, op, operands))
    return known


def _built(scope: Scope, op: str, operands: tuple[Any, ...]) -> Any:
    if all(type(x) in _INTEGER_TYPES for x in operands):
        if (result := _simplified(scope, op, operands)) is not None:
            return result
    elif op in ("floordiv", "mod"):
        return Real(scope, f"real_{op}", operands)
    elif op in ("min", "max"):
        return Real(scope, op, operands)
    return Real(scope, op, operands) if op in REAL_SOURCES else _atom(scope, op, operands)


def _atom(scope: Scope, op: str, operands: tuple[Any, ...]) -> Dim:
    key = ("atom", op, *map(_key, operands))
    if key not in scope.interned:
        scope.interned.setdefault(key, Dim(scope, op, operands, *bounds.of_operation(op, operands)))
    found: Dim = scope.interned[key]
    return found


def _terms(x: Any) -> Polynomial:
    return polynomials.constant(x) if type(x) is int else x.terms


def _polynomial(scope: Scope, terms: Polynomial) -> Any:
    """An int if it is constant, and the atom itself if it is just one."""
    if not any(terms):
        return terms.get((), 0)
    if len(terms) == 1:
        ((term, factor),) = terms.items()
        if factor == len(term) == 1:
            return scope.expressions[term[0]]
    key = frozenset(terms.items())
    if key not in scope.interned:
        made = Dim(scope, "polynomial", (), *bounds.of_polynomial(scope, terms))
        made.terms = terms
        made.dependencies = [scope.expressions[n] for term in terms for n in term]
        scope.interned.setdefault(key, made)
    return scope.interned[key]


def _simplified(scope: Scope, op: str, operands: tuple[Any, ...]) -> Any:
    """For an operation on integers. None if it has no simpler form."""
    return _SIMPLIFIERS[op](scope, *operands) if op in _SIMPLIFIERS else None


def _power(scope: Scope, base: Any, exponent: Any) -> Any:
    return math.prod([base] * exponent) if exponent >= 0 else None


def _split(scope: Scope, a: Any, divisor: int) -> tuple[Any, Any, int]:
    """q, r and d such that a / divisor = q + r / d, with as little as possible left in r."""
    whole = {t: n // divisor for t, n in a.terms.items() if n % divisor == 0 or not t}
    rest = polynomials.added(a.terms, whole, -divisor)
    common = math.gcd(divisor, *(factor for term, factor in rest.items() if term))
    reduced = {term: factor // common for term, factor in rest.items() if factor // common}
    quotient = {term: factor for term, factor in whole.items() if factor}
    return _polynomial(scope, quotient), _polynomial(scope, reduced), divisor // common


def _floordiv(scope: Scope, a: Any, b: Any) -> Any:
    if (exact := polynomials.exact_quotient(_terms(a), _terms(b))) is not None:
        return _polynomial(scope, exact)
    if type(b) is not int:
        return None
    if b < 0:
        return -a // -b
    quotient, rest, divisor = _split(scope, a, b)
    if type(rest) is int:
        return quotient + rest // divisor
    if rest.low // divisor == rest.high // divisor:
        return quotient + rest.low // divisor
    return quotient + _atom(scope, "floordiv", (rest, divisor))


def _mod(scope: Scope, a: Any, b: Any) -> Any:
    if polynomials.exact_quotient(_terms(a), _terms(b)) is not None:
        return 0
    if type(b) is not int or b < 0:
        return None
    rest = _polynomial(scope, {t: n % b for t, n in a.terms.items() if n % b})
    return rest if type(rest) is int else _atom(scope, "mod", (rest, b))


def _ordered(a: Any, b: Any) -> tuple[Any, Any] | None:
    """The smaller and the larger, if bounds tell them apart."""
    low, high = bounds.of(a - b)
    return (a, b) if high <= 0 else (b, a) if low >= 0 else None


def _less(scope: Scope, a: Any, b: Any) -> int | None:
    low, high = bounds.of(a - b)
    return 1 if high < 0 else 0 if low >= 0 else None


_SIMPLIFIERS: dict[str, Callable[..., Any]] = {
    "add": lambda scope, a, b: _polynomial(scope, polynomials.added(_terms(a), _terms(b))),
    "sub": lambda scope, a, b: _polynomial(scope, polynomials.added(_terms(a), _terms(b), -1)),
    "mul": lambda scope, a, b: _polynomial(scope, polynomials.multiplied(_terms(a), _terms(b))),
    "pow": _power,
    "floordiv": _floordiv,
    "mod": _mod,
    "min": lambda scope, a, b: (_ordered(a, b) or (None, None))[0],
    "max": lambda scope, a, b: (_ordered(a, b) or (None, None))[1],
    "less": _less,
    "both": lambda scope, a, b: (a and b) if type(a) is int else None,
    "choose": lambda scope, c, a, b: (a if c else b) if type(c) is int else a if a is b else None,
    "floor": lambda scope, a: a,
}


# Comparisons, which record guards


def _is_less(a: Any, b: Any) -> bool:
    if type(a) is Dim and type(b) is int and not a.low < b <= a.high:
        return b > a.high
    if type(a) not in _INTEGER_TYPES or type(b) not in _INTEGER_TYPES:
        return not _is_equal(apply("less", a, b), 0)
    difference = a - b
    low, high = bounds.of(difference)
    if high < 0 or low >= 0:
        return high < 0
    (base, factor, offset), visit = difference.scaled, difference.scope.visit
    # The sign of the difference changes between `edge - 1` and `edge`.
    edge = -(offset // factor) if factor > 0 else offset // -factor + 1
    is_above = visit.value_of(base) >= edge
    visit.require(base.number, Guard(low=edge) if is_above else Guard(high=edge - 1))
    return bool(is_above == (factor < 0))


def _is_at_most(a: Any, b: Any) -> bool:
    if type(a) in _INTEGER_TYPES and type(b) in _INTEGER_TYPES:
        return not _is_less(b, a)
    # A NaN is neither less nor equal. One guard for both, since either outcome will do.
    return not _is_equal(apply("less", a, b) + 1 - apply("differ", a, b), 0)


def _is_equal(a: Any, b: Any) -> bool:
    if type(a) is Dim and type(b) is int and not a.low <= b <= a.high:
        return False
    if type(a) not in _INTEGER_TYPES or type(b) not in _INTEGER_TYPES:
        return _is_equal(apply("differ", a, b), 0)
    difference = a - b
    low, high = bounds.of(difference)
    if low > 0 or high < 0 or low == high:
        return low == high == 0
    (base, factor, offset), visit = difference.scaled, difference.scope.visit
    root, remainder = divmod(-offset, factor)
    if remainder:
        return False
    is_equal = visit.value_of(base) == root
    visit.require(base.number, Guard(root, root) if is_equal else Guard(excluded=frozenset([root])))
    return bool(is_equal)
