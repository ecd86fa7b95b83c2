"""CUDA and OpenCL: one set of schedules, one C printer, and a thin driver for each."""
