"""Symbolic extents, with which one trace and one program serve many shapes.

A `Dim` is an integer expression over named extents, and stands wherever a shape has an int. It also
has a value: that for the shapes in hand. A comparison answers from that value and records a
*guard*, so what is built is right for all the extents that pass its guards. Code that needs a real
int gets one, at the price of a guard that only this value passes. That is called *specialising*.

A `Dim` is no subclass of int, because C code would read its value and record no guard. Annotations
say `int` all the same, since all but a few lines treat the two alike.

- `expressions.py` has `Dim`, its floating-point counterpart `Real`, and their arithmetic.
- `polynomials.py` is the normal form that lets equal expressions be one object.
- `bounds.py` finds the range of an expression's values.
- `operations.py` defines the operations that are no polynomials.
- `scope.py` holds the expressions of one trace, their values and their guards.
- `substitution.py` finds and replaces the expressions in nested values.
- `signature.py` gives the shapes of a call their symbols.
- `text.py` and `encoding.py` write expressions for people and for files.
- `binding.py` generates the function that checks guards and evaluates sizes for new shapes.
"""

from strida.core.dims.expressions import (
    Dim,
    Expression,
    Real,
    choose,
    estimate,
    gcd,
    larger,
    less,
    smaller,
    value_of,
)
from strida.core.dims.scope import Scope
from strida.core.dims.substitution import agree, has_dims, is_surely_same

__all__ = [
    "Dim", "Expression", "Real", "Scope", "agree", "choose", "estimate", "gcd", "has_dims",
    "is_surely_same", "larger", "less", "smaller", "value_of",
]  # fmt: skip
