"""CUDA and OpenCL devices, through their Python bindings."""
