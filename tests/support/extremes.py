"""Inputs on which textbook formulas fail, and the comparison with PyTorch in float64."""

import numpy as np
import torch

import strida as sd


def _balanced(z):
    """Huge values that cancel, so that their mean says nothing of their size."""
    return np.where(np.indices(z.shape).sum(0) % 2, 2.0**80, -(2.0**80))


# Each makes an input from standard normal numbers.
KINDS = {
    "ordinary": lambda z: z,
    "offset": lambda z: 4000 + z / 8,
    "hundreds": lambda z: z * 150,
    "large": lambda z: z * 1e12,
    "huge": lambda z: z * 1e30,
    "balanced": _balanced,
    "tiny": lambda z: z * 1e-25,
    "zeros": lambda z: z * 0,
    "sparse": lambda z: np.where(z > 0.3, z, 0),
    "constant": lambda z: z * 0 + 7777.7,
    "huge_constant": lambda z: z * 0 + 3.3e21,
    "huge_offset": lambda z: (4000 + z / 8) * 1e20,
    "outliers": lambda z: np.where(z > 1, 1e22, z),
}


def centred(x, axes):
    """PyTorch's own layers lose the digits of a huge constant row even in float64."""
    return x - x.mean(axes, keepdim=True)


def standardised(x, axes, eps=1e-5):
    return centred(x, axes) / (centred(x, axes).square().mean(axes, keepdim=True) + eps).sqrt()


def assert_near(found, wanted, label, floor=0.0):
    """The error may be 1e-4 of a value, plus 1e-5 of the largest one, plus the floor."""
    with np.errstate(over="ignore"):
        found, wanted = np.asarray(found), wanted.detach().numpy().astype(np.float32)
    assert found.shape == wanted.shape, label
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    slack = 1e-5 * float(largest) + floor + 1e-37
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=slack, err_msg=label)


class Audit:
    """Compares a function and its gradients with a reference: compiled, and eager on the CPU."""

    def __init__(self, ours, theirs, device=None):
        def both(dy, *arrays):
            y, backward = sd.vjp(ours, *arrays)
            return y, backward(dy)

        self.theirs, self.device = theirs, device
        self.ways = {"compiled": sd.jit(both)} | ({} if device else {"eager": both})

    def check(self, label, *arrays):
        leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
        y = self.theirs(*leaves)
        dy = np.asarray(np.random.default_rng(0).uniform(0.5, 1.5, y.shape), np.float32)
        gradients = torch.autograd.grad(y, leaves, torch.tensor(dy).double())
        given = [sd.asarray(x, device=self.device) for x in (dy, *arrays)]
        for way, function in self.ways.items():
            with np.errstate(all="ignore"):
                found, found_gradients = function(*given)
            assert_near(found, y, f"{label}, {way}")
            for n, pair in enumerate(zip(found_gradients, gradients, strict=True)):
                assert_near(*pair, f"{label}, {way}, gradient {n}", floor=1e-6)  # Terms cancel.
