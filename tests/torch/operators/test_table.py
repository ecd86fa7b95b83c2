"""Each rule against PyTorch's own kernel, on the samples of PyTorch's operator database.

The samples are run eagerly, forward and backward, and the ATen calls that they make are recorded.
"""

import functools
import random
import warnings
from collections import defaultdict

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as trees
from torch.utils._python_dispatch import TorchDispatchMode

import strida as sd
from strida.torch.operators import RULES
from strida.torch.operators.elementwise import COMPARISONS
from strida.torch.saving import MAX_POOL_GRADIENTS
from strida.torch.splitting import Splitter
from tests.support.effort import draws
from tests.support.pytorch import assert_same, compiled

aten = torch.ops.aten
pytestmark = pytest.mark.slow
TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 6e-2}
SAMPLES_OF_EACH_ENTRY = 12
# Entries whose names are not those of the operators that they call.
OTHER_ENTRIES = """__getitem__ __rpow__ contiguous conv1d conv2d conv3d conv_transpose2d batch_norm
    group_norm instance_norm layer_norm log_softmax softmax max_pool2d max_pool3d pad to std
    scaled_dot_product_attention adaptive_avg_pool2d adaptive_avg_pool3d floor_divide"""


def unreached(generator):
    """Calls that only tracing makes, or that the database has no sample for."""
    x, vector = (torch.rand(shape, generator=generator) for shape in ((3, 4, 5), (4,)))
    whole, indices = (x * 99).long(), [None, torch.tensor([2, 0, -1])]
    norm = (x, vector, vector - 1, vector * 2, vector + 1)
    calls = [
        (aten._native_batch_norm_legit_functional, (*norm, True, 0.1, 1e-5)),
        (aten._native_batch_norm_legit_functional, (*norm, False, 0.1, 1e-5)),
        (aten._native_batch_norm_legit_no_training, (*norm, 0.1, 1e-5)),
        (aten._unsafe_index, (x, indices)),
        (aten._unsafe_index_put, (x, indices, x[:, :3], True)),
        (aten.alias, (x,)),
        (aten.any.dims, (x > 0.9, [0, 2])),
        (aten.arange.start_step, (2.5, 9, 1.5)),
        (aten.clamp, (x, 0.3, 0.6)),
        (aten.clamp, (whole, None, 20.5)),
        (aten.copy, (x, vector[:, None].double())),
        (aten.div.Scalar_mode, (whole - 50, 7), {"rounding_mode": "trunc"}),
        (aten.div.Scalar_mode, (whole - 50, -7), {"rounding_mode": "floor"}),
        (aten.lift_fresh_copy, (x,)),
        (aten.remainder.Scalar, (whole - 50, 7)),
        (aten.fmod.Scalar, (whole - 50, -7)),
        (aten.fmod.Scalar, (x - 0.5, 0.2)),
        (aten.as_strided, (x.permute(2, 0, 1), [6, 1, 10], [1, 7, 6])),
        (aten.as_strided_scatter, (x.permute(2, 0, 1), x.view(6, 10) * 2, [6, 10], [1, 6])),
        (aten.sub.Scalar, (x, 2, 3)),
        (aten.add.Scalar, (whole, 2.5)),
        (aten.pow.Scalar, (2.5, x)),
        (aten.fill.Scalar, (whole, 3)),
        (torch.ops.prims.convert_element_type, (x * 9, torch.int16)),
        (torch.ops.prims.sum, (x, [0, 2])),
        (torch.ops.prims.iota, (5,), {"start": 2, "step": 3, **IOTA}),
    ]
    calls += [(getattr(aten, f"bitwise_{n}").Scalar, (whole, 21)) for n in ("and", "or", "xor")]
    calls += [(getattr(aten, name).Scalar, (whole, 20.5)) for name in COMPARISONS]
    return calls + fused_layers(generator)


def fused_layers(generator):
    def drawn(*shapes):
        return [torch.randn(shape, generator=generator) for shape in shapes]

    x, *attention = drawn((3, 5, 8), (24, 8), (24,), (8, 8), (8,))
    others, calls = drawn(*[(8,)] * 4, (6, 8), (6,), (8, 6), (8,)), []
    for kind, shape in enumerate([(5, 5), (3, 5), (3, 2, 5, 5)]):
        mask = (drawn(shape)[0] > 0) & (torch.arange(5) > 0)
        layer = (x, 8, 2, *attention, kind > 0, kind > 1, 1e-5, *others, mask, kind)
        heads = (x, x + 1, x * 2, 8, 2, *attention, mask, kind > 0, kind > 1, kind)
        calls += [(aten._transformer_encoder_layer_fwd, layer)]
        calls += [(aten._native_multi_head_attention, heads)]
    return calls


IOTA = {"dtype": torch.int32, "device": torch.device("cpu"), "requires_grad": False}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = defaultdict(list)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        copies = trees.tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
        results = operator(*args, **(kwargs or {}))
        if operator in RULES:
            self.calls[operator].append(copies)
        return results


def run_both_ways(entry, sample):
    results = trees.tree_leaves(entry.op(sample.input, *sample.args, **sample.kwargs))
    tracked = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    if tracked:
        torch.autograd.backward(tracked, list(map(torch.rand_like, tracked)))


@functools.cache
def recorded_calls():
    from torch.testing._internal.common_methods_invocations import op_db

    names = {operator.overloadpacket.__name__ for operator in RULES} | set(OTHER_ENTRIES.split())
    recording, rng = Recording(), random.Random(0)
    entries = [entry for entry in op_db if entry.name.removeprefix("nn.functional.") in names]
    for entry in entries:
        for dtype in (torch.float32, torch.int64, torch.bool):
            if dtype not in entry.supported_dtypes("cpu"):
                continue
            tracks = dtype.is_floating_point and entry.supports_autograd
            samples = list(entry.sample_inputs("cpu", dtype, requires_grad=tracks))
            with recording, warnings.catch_warnings(action="ignore"):
                for sample in rng.sample(samples, min(len(samples), SAMPLES_OF_EACH_ENTRY)):
                    run_both_ways(entry, sample)
    for operator, *arguments in unreached(torch.Generator().manual_seed(0)):
        with recording, torch.no_grad():
            operator(*arguments[0], **(arguments[1] if arguments[1:] else {}))
    return recording.calls


def by_strida(operator, args, kwargs):
    """The results, or None if strida leaves this call to PyTorch."""
    leaves, structure = trees.tree_flatten((args, kwargs))
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(*tensors):
        given = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
        args, kwargs = trees.tree_unflatten(given.values(), structure)
        results = trees.tree_leaves(operator(*args, **kwargs))
        return [y if y is None else y.clone() for y in results]  # Or PyTorch would take the views.

    tensors = [leaves[n].detach() for n in places]
    sd.torch.fallbacks(clear=True)
    results = Splitter(make_fx(call, tracing_mode="fake")(*tensors)).runnable()(tensors)
    return None if sd.torch.fallbacks() else results


def comparable(operator, ours, theirs):
    """Pairs of results. PyTorch leaves some undefined, and its tracing gives them other shapes."""
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if b is not None]
    if "empty" in operator.__name__:
        return [(torch.tensor(a.shape), torch.tensor(b.shape)) for a, b in pairs]
    return [(a, b) for a, b in pairs if b.numel() or "batch_norm" not in operator.__name__]


# Only PyTorch's arithmetic on symbolic sizes has `true_divide`, so `test_backend.py` checks it.
CHECKED_APART = (*MAX_POOL_GRADIENTS, aten.true_divide.Tensor)


@pytest.mark.parametrize("operator", [n for n in RULES if n not in CHECKED_APART], ids=str)
def test_a_rule_agrees_with_pytorch(operator):
    calls, wanted, checked = list(recorded_calls()[operator]), len(draws(4)), 0
    random.Random(0).shuffle(calls)
    for args, kwargs in calls:
        with torch.no_grad():
            if (ours := by_strida(operator, args, kwargs)) is None:
                continue
            theirs = trees.tree_leaves(operator(*args, **kwargs))
        for a, b in comparable(operator, ours, theirs):
            assert_same(a, b, TOLERANCES.get(b.dtype, 1e-6))
        if (checked := checked + 1) == wanted:
            return
    assert checked, "no sample reached the rule"


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("name", ["max_pool", "adaptive_max_pool"])
def test_the_gradients_of_maxima_agree_with_pytorch(name, rank):
    """They need their forward node, so they go through the whole back end."""
    calls = recorded_calls()[
        getattr(aten, f"{name}{rank}d{'_with_indices' * (name[0] == 'm')}").default
    ]
    pool = getattr(torch.nn.functional, f"{name}{rank}d")
    for (x, *options), _ in random.Random(0).sample(calls, len(draws(3))):
        for keeps_indices in (False, True):

            def f(x, options=options, keeps_indices=keeps_indices):
                results = pool(x, *options, return_indices=True)
                return results if keeps_indices else results[:1]

            leaf = x.detach().double().round().requires_grad_()  # With ties.
            ours, theirs = (
                (ys := run(leaf), torch.autograd.grad(ys[0].sin().sum(), leaf))
                for run in (compiled(f), f)
            )
            assert_same(ours, theirs)
            assert ys and not sd.torch.fallbacks()
