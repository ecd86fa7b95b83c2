"""The attributes of the operators that hold subgraphs.

A subgraph sees nothing of the graph around it. The outer values that it reads, its *captures*, are
the node's last inputs, and the last inputs of each of the node's subgraphs.
"""

from typing import NamedTuple

from strida.compiler.ir import Function


class Cond(NamedTuple):
    """The inputs are a predicate and then the captures. Each branch takes the captures."""

    if_true: Function
    if_false: Function


class While(NamedTuple):
    """The inputs are the carried values and then the captures. Both subgraphs take them all.

    The body gives the next carried values, and the node gives the last ones.
    """

    condition: Function
    body: Function


class Scan(NamedTuple):
    """The inputs are the carried values, the scanned ones, and then the captures.

    The body takes them all, with one slice along the first axis for each scanned value. It gives
    the next carried values, and then one slice of each stacked result. The node gives the last
    carried values, and then the stacked results.
    """

    body: Function
    length: int  # The number of iterations, which may be 0.
    carried: int  # How many of the inputs are carried.
    scanned: int


# The record of each operator that holds subgraphs.
CONTROL_FLOW: dict[str, type[Cond | While | Scan]] = {
    "cond": Cond,
    "while_loop": While,
    "scan": Scan,
}


def subgraphs(attributes: object) -> dict[str, Function]:
    """The subgraphs in any node's attributes, by the names of their fields."""
    if not isinstance(attributes, Cond | While | Scan):
        return {}
    fields = attributes._asdict().items()
    return {name: value for name, value in fields if isinstance(value, Function)}
