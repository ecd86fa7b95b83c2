"""Running convolutions by each of Winograd's methods, and a reference for them."""

import numpy as np
import pytest

from tests.support.kernels import TARGETS

# In the choices of both the convolution and its weights' gradient.
SIDE_2, SIDE_4 = 2, 3
each_method = pytest.mark.parametrize(
    ("target", "choice"),
    [(target, choice) for target in TARGETS for choice in (SIDE_2, SIDE_4)],
    ids=lambda value: getattr(value, "processor", value),
)


def windows_of(x, padding):
    """N, C, the axes of the results, and those of a window of 3 along each."""
    padded, rank = np.pad(x.astype(float), [(0, 0), (0, 0), *padding]), len(padding)
    return np.lib.stride_tricks.sliding_window_view(padded, (3,) * rank, range(2, x.ndim))
