"""Matrix products. A `Product` says where the elements lie, and a schedule walks over them.

- `product.py` is what the schedules ask of a product.
- `slices.py` is the main loop, which passes both operands through shared memory.
- `tile.py` is the usual schedule, and `few_rows.py` the one for a GEMV.
- `matmul.py` has the products of plain matrices and of bytes, and `dequantized.py` that of blocks.
"""
