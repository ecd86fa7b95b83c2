"""Replaces the nodes whose inputs are all constants by their results."""

from strida.compiler.folding import fold
from strida.compiler.ir import Function, rewritten


def fold_constants(function: Function) -> Function:
    return rewritten(function, lambda builder, node: fold(node))
