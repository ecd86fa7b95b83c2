"""The compiler, from a traced function to a program.

`ir.py` defines functions. `passes/` rewrites one, `fusion/` groups its nodes into kernels, and
`lowering/` gives each value a place in memory and each node its launches. `pipeline.py` runs these
stages in order.
"""
