"""Window kernels for the CPU. docs/kernels.md says which schedule serves which case."""
