"""Graphs, from recorded nodes to a running program.

`passes/` rewrites a function, `fusion.py` groups its nodes into kernels, `lowering.py` gives each
value a place in memory and each node its launches, and `executable.py` runs them.
"""
