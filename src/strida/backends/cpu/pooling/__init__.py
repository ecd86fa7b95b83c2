"""Window kernels for the CPU. docs/architecture.md says which schedule serves which case."""
