"""From the kernel language to CUDA C and OpenCL C."""
