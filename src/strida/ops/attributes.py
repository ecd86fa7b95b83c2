"""The records that hold operators' attributes: what a node knows besides its inputs.

Each operator names one record, and operators with the same options share it. Readers get it with
`node.attributes_as(Record)`. Saved programs store the fields in order, so do not reorder them.
The records of convolution, pooling, control flow and fused steps are beside those operators.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from strida.core.dtypes import DType
from strida.core.spec import Shape

# As the caller wrote them, so they may be negative. None stands for all the axes.
Axes: TypeAlias = int | tuple[int, ...] | None
# A key of basic indexing, where None adds an axis.
BasicKey: TypeAlias = tuple[int | slice | None, ...]
# For each of the leading axes, whether an array of indices selects along it.
IndexedAxes: TypeAlias = tuple[bool, ...]


class Attributes(Protocol):
    """Any record, which is to say any named tuple. It cannot be indexed by position."""

    def __iter__(self) -> Iterator[object]: ...

    def _asdict(self) -> dict[str, object]: ...

    def _replace(self, *args: Any, **fields: Any) -> Self: ...


A = TypeVar("A", bound=Attributes)


def expect(attributes: Attributes, record: type[A]) -> A:
    """The attributes, typed as the record that the reader knows them to be."""
    assert isinstance(attributes, record), f"{attributes} is not a {record.__name__}"
    return attributes


class NoAttributes(NamedTuple):
    pass


NO_ATTRIBUTES = NoAttributes()


class UserOptions(NamedTuple):
    """The keyword arguments of an operator from `sd.ops.register`, sorted by name."""

    pairs: tuple[tuple[str, object], ...]


class ToType(NamedTuple):
    dtype: DType


class ExtentValue(NamedTuple):
    value: float  # An expression over symbolic extents, unless they have all become numbers.
    dtype: DType


# Views


class ToShape(NamedTuple):
    to: int | Shape


class AlongAxes(NamedTuple):
    axis: Axes


class Permutation(NamedTuple):
    axes: tuple[int, ...] | None  # None reverses them.


class BasicIndex(NamedTuple):
    key: BasicKey


class DiagonalOffset(NamedTuple):
    offset: int


class IntoView(NamedTuple):
    to: Shape
    view: str  # The operator that selects the part to write.
    view_attributes: Attributes


class IntoSlices(NamedTuple):
    to: Shape
    keys: tuple[BasicKey, ...]  # One for each input.


# Arrangements


class AlongAxis(NamedTuple):
    axis: int


class Positions(NamedTuple):
    to: Shape
    dtype: DType


class MemoryOrder(NamedTuple):
    order: str  # C or F.


class TileCounts(NamedTuple):
    counts: tuple[int, ...]


class Triangle(NamedTuple):
    k: int  # The last diagonal that is kept.


class Repeats(NamedTuple):
    repeats: int
    axis: int


class Shifts(NamedTuple):
    shifts: tuple[int, ...]
    axes: tuple[int, ...]


# Indexing with arrays


class GatherKey(NamedTuple):
    key: IndexedAxes


class ScatterKey(NamedTuple):
    to: Shape
    key: IndexedAxes


class UpperBound(NamedTuple):
    bound: int  # The lowest value that is refused.
    subject: str = ""  # What the error calls a value, in place of the operator's own word.


# Reductions


class Reduce(NamedTuple):
    axis: Axes
    keepdims: bool = False


class TypedReduce(NamedTuple):
    axis: Axes
    dtype: DType | None = None
    keepdims: bool = False


class Variance(NamedTuple):
    axis: Axes
    correction: float
    keepdims: bool = False


class Cumulative(NamedTuple):
    axis: int
    dtype: DType | None = None
    include_initial: bool = False


class SoftmaxAxes(NamedTuple):
    axis: Axes
    return_masked: bool = False  # A second result: whether each row holds only minus infinity.


def reduced_axes(attributes: Attributes) -> tuple[int, ...]:
    """The axes of a sum, product, maximum or minimum, once the passes have spelled them out."""
    assert isinstance(attributes, (Reduce, TypedReduce)) and isinstance(attributes.axis, tuple)
    return attributes.axis


# Sorting and searching


class SortOrder(NamedTuple):
    axis: int
    descending: bool
    stable: bool


class SearchSide(NamedTuple):
    side: str  # left or right.


class Membership(NamedTuple):
    invert: bool


# Fourier transforms and linear algebra


class Fourier(NamedTuple):
    n: int | None
    axis: int
    norm: str


class CholeskyFactor(NamedTuple):
    upper: bool


class QrMode(NamedTuple):
    mode: str  # reduced or complete.


class SvdShape(NamedTuple):
    full_matrices: bool
