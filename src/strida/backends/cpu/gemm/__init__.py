"""Matrix products (GEMM): the micro-kernel, its packed operands and its epilogue."""
