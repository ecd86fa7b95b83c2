"""Matrix multiplication (GEMM): C = A @ B, where A is M x K and B is K x N.

- `microkernel.py` computes one MR x NR tile of C. Convolution and attention call it too.
- `packing.py` copies a part of an operand into the panels that the micro-kernel reads.
- `epilogue.py` applies the fused bias, activation and so on to C, and stores the results.
- `matmul.py` is the schedule for two operands that are known only at run time.
- `few_rows.py` is the schedule for a few rows times a constant, GEMV included. With many rows,
  such a product runs as a 1x1 convolution (`plan_linear` in `conv/schedules.py`).
"""
