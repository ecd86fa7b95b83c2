import numpy as np


class CpuDevice:
    name = "cpu"
    description = "temporary"
    n = 2

    def has_kernel(self, op):
        return False

    def allocator(self, t):
        return lambda: np.ndarray(
            t.shape, t.dtype, strides=[s * t.dtype.itemsize for s in t.strides]
        )

    def set_num_threads(self, n):
        self.n = n

    def get_num_threads(self):
        return self.n
