"""The kernel generators for GPUs."""
