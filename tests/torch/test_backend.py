"""What a PyTorch program may do around a compiled model. Eager PyTorch is the reference."""

import copy
import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import strida as sd
from benchmarks.torch_networks import Residual, UNet, head, normed
from strida.torch import segments
from tests.support.pytorch import assert_same, compiled, step, twins

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


@pytest.fixture
def traces(monkeypatch):
    """One entry for each time that a segment is traced."""
    made, original = [], segments.Segment._compiled
    monkeypatch.setattr(
        segments.Segment, "_compiled", lambda *given: made.append(1) or original(*given)
    )
    return made


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def small():
    return nn.Sequential(*normed(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), *head(4, 5))


def resnet():
    stem = [*normed(3, 8, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, Residual(8, 8), Residual(8, 16), *head(16, 5))


def mobile():
    depthwise = [nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.GroupNorm(2, 8), nn.Hardswish()]
    grown = [nn.Upsample(scale_factor=2, mode="bilinear"), nn.AvgPool2d(3), nn.Dropout(0.2, True)]
    return nn.Sequential(*normed(3, 8, 1), nn.ReLU6(), *depthwise, *grown, *head(8, 5))


class Encoder(nn.Module):
    """Its last layer is tied to its embedding."""

    def __init__(self, dropout):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 16, padding_idx=0), nn.Linear(16, 20)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout, "gelu", batch_first=True)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        is_padding = torch.arange(tokens.shape[1]) > tokens[:, :1]
        return self.head(self.layer(self.embedding(tokens), src_key_padding_mask=is_padding))


MODELS = {
    "resnet": (resnet, lambda: randn(3, 3, 30, 33)),
    "mobile": (mobile, lambda: randn(2, 3, 12, 13)),
    "unet": (lambda: UNet(2, (4, 8), 3, 2), lambda: randn(2, 3, 8, 12)),
    "unet3d": (lambda: UNet(3, (4, 8), 1, 2), lambda: randn(2, 1, 4, 6, 8)),
    "encoder": (lambda: Encoder(0), lambda: torch.randint(20, (3, 7))),
    "encoder with dropout": (lambda: Encoder(0.2), lambda: torch.randint(20, (3, 7))),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_agree_in_both_modes_and_leave_only_random_numbers(name):
    build, draw = MODELS[name]
    (model, twin, run), x = twins(build(), fullgraph=True), draw()
    for trains in (True, False):
        assert_same(step(run, model.train(trains), x), step(twin, twin.train(trains), x))
    with torch.no_grad():
        assert_same(run(x), twin(x))
    assert set(sd.torch.fallbacks()) <= {"aten.bernoulli.p"}


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_results_and_gradients_have_pytorchs_strides(order):
    model, twin, run = twins(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).to(memory_format=order))
    x = randn(2, 3, 6, 7).contiguous(memory_format=order).requires_grad_()
    ours, theirs = (
        (y := f(x), *torch.autograd.grad(y.sum(), [x, each[0].weight]))
        for f, each in ((run, model), (twin, twin))
    )
    assert_same(ours, theirs)
    assert [each.stride() for each in ours] == [each.stride() for each in theirs]


def test_views_share_memory_as_they_do_eagerly():
    def f(x):
        y = x.sin()
        return x[1:].t(), y, y[:, ::2], y[:1].expand(4, 6), y.clone(), x.clone()

    x = randn(4, 6)
    ours, theirs = compiled(f)(x), f(x)
    assert_same(ours, theirs)
    assert [y.stride() for y in ours] == [y.stride() for y in theirs]

    def owners(results):
        addresses = [y.untyped_storage().data_ptr() for y in (x, *results)]
        return list(map(addresses.index, addresses))

    assert owners(ours) == owners(theirs)


def test_inputs_are_changed_in_place():
    def f(a, b):
        a[1:].mul_(2)
        b.add_(a.sum())
        return a + b

    ours, theirs = (given := [randn(3, 4), randn(4)]), copy.deepcopy(given)
    assert_same((compiled(f)(*ours), ours), (f(*theirs), theirs))


@pytest.mark.parametrize("tracks", [True, False])
def test_every_way_of_changing_weights_is_seen(tracks):
    (model, twin, run), x = twins(small().eval()), randn(2, 3, 8, 8)
    state = small().double().state_dict()

    def optimise(each):
        with torch.enable_grad():
            step(each, each, x)
        torch.optim.AdamW(each.parameters(), lr=0.1).step()

    changes = [
        lambda each: None,
        optimise,
        lambda each: each[0].weight.data.mul_(2),
        lambda each: each[0].weight.detach().numpy().__iadd__(1),
        lambda each: setattr(each[0].weight, "data", each[0].weight.data.flip(0)),
        lambda each: each.load_state_dict(state),
    ]
    with torch.set_grad_enabled(tracks):
        for change in changes:
            change(model), change(twin)
            assert_same(run(x), twin(x), 1e-6)


@torch.no_grad()
def test_frozen_weights_are_read_once_for_each_model_and_version(traces):
    x, options = randn(2, 3, 8, 8), {"frozen": True}
    model, twin, run = twins(small().eval(), options=options)
    assert_same([run(x), run(x)], [twin(x)] * 2)
    assert len(traces) == 1
    other = small().double().eval()  # PyTorch gives it the same graph.
    assert_same(torch.compile(other, backend="strida", options=options)(x), other(x))
    model.load_state_dict(other.state_dict())
    assert_same(run(x), other(x))
    assert len(traces) == 3


def update_statistics(model, x):
    model.train()(x)
    model.eval()


def take_fused_step(model, x):
    with torch.enable_grad():
        model(x).sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def load_other_weights(model, x):
    model.load_state_dict(small().state_dict())


@pytest.mark.parametrize(
    "mode, change",
    [
        (torch.no_grad, update_statistics),
        (torch.no_grad, take_fused_step),
        (torch.inference_mode, load_other_weights),
    ],
)
def test_frozen_weights_follow_changes_that_have_no_version(mode, change):
    x = randn(2, 3, 8, 8)
    with mode():
        model, _, run = twins(small().eval(), options={"frozen": True})
        run(x)
        change(model, x)
        assert_same(run(x), model(x))


@torch.no_grad()
def test_frozen_weights_keep_no_program_for_earlier_values(monkeypatch):
    programs, original = weakref.WeakSet(), segments.Segment._compiled
    monkeypatch.setattr(
        segments.Segment, "_compiled", lambda *given: programs.add(p := original(*given)) or p
    )
    model, _, run = twins(nn.Linear(3, 3), options={"frozen": True})
    for _ in range(3):
        run(randn(2, 3))
        model.weight.add_(1)
    gc.collect()
    assert len(programs) == 1


@torch.no_grad()
def test_frozen_models_still_update_their_buffers(traces):
    model, twin, run = twins(small(), options={"frozen": True})
    for x in randn(3, 2, 3, 8, 8):
        assert_same((run(x), list(model.buffers())), (twin(x), list(twin.buffers())))
    assert len(traces) == 1


def test_a_graph_can_be_retained_and_several_can_be_alive():
    (model, twin, run), x = twins(small()), randn(2, 3, 8, 8)
    for f, each in ((run, model), (twin, twin)):
        step(f, each, x)
        first, second = f(x).square().sum(), f(x + 1).square().sum()
        first.backward(retain_graph=True)
        second.backward()
        first.backward()
    assert_same(*([weight.grad for weight in each.parameters()] for each in (model, twin)))


@pytest.mark.parametrize(
    "middle",
    [
        lambda: [nn.BatchNorm2d(16), nn.ReLU()],
        lambda: [nn.BatchNorm2d(16, affine=False), nn.ReLU6()],
        lambda: [nn.LayerNorm(16), nn.GELU()],
        lambda: [nn.SiLU()],
    ],
)
def test_one_activation_is_saved_between_two_convolutions(middle):
    model, twin, run = twins(nn.Sequential(nn.Conv2d(1, 16, 1), *middle(), nn.Conv2d(16, 1, 1)))
    x, sizes = randn(4, 1, 16, 16) * 5, []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: sizes.append(saved.numel()) or saved, lambda saved: saved
    ):
        ours = step(run, model, x)
    assert sizes.count(16 * x.numel()) == 1
    assert_same(ours, step(twin, twin, x))


@torch.no_grad()
def test_float32_batch_statistics_survive_offsets_and_infinities():
    x = torch.randn(8, 4, 5, 5)
    x[:, 0] += 1e6
    x[:, 1] *= 1e18
    x[0, 2, 0, 0] = torch.inf
    norm, exact = (nn.BatchNorm2d(4, momentum=1, dtype=dtype) for dtype in (x.dtype, torch.float64))
    compiled(norm)(x), exact(x.double())
    for name in ("running_mean", "running_var"):
        assert_same(getattr(norm, name).double(), getattr(exact, name), 1e-6)


def test_a_saved_input_that_was_changed_is_refused():
    x, w = randn(3, 4), randn(4, 4).requires_grad_()
    y = compiled(lambda x, w: x @ w.t())(x, w)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("layer", [nn.GELU(), nn.LayerNorm(4, elementwise_affine=False)])
def test_the_input_of_a_layer_without_a_gradient_can_be_changed(layer):
    def f(x, w):
        return layer(x) @ w

    def gradient(run):
        given = x.clone()
        y = run(given, w)
        given.add_(1)
        return torch.autograd.grad(y.sum(), w)

    x, w = randn(3, 4), randn(4, 4).requires_grad_()
    assert_same(gradient(compiled(f)), gradient(f))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: [functional.relu6(x)],
        lambda x: [functional.relu6(x).mT],
        lambda x: [x.sort().values, x.sort().values],
    ],
)
def test_results_can_be_changed_before_the_backward_pass(f):
    def changed(run):
        results = run(x)
        results[0].add_(1)
        return results, torch.autograd.grad(results[0].sin().sum(), x)

    x = randn(4, 4).requires_grad_()
    assert_same(changed(compiled(f)), changed(f))


def test_indices_are_whole_beside_the_same_pooling_without_them():
    def f(x):
        return functional.max_pool2d(x, 2).sin(), functional.max_pool2d(x, 2, return_indices=True)

    x = randn(2, 3, 4, 4).requires_grad_()
    assert_same(compiled(f)(x), f(x))


def test_a_model_can_overwrite_a_buffer_that_it_has_read():
    class Queue(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("keys", randn(4, 4))

        def forward(self, x):
            y = super().forward(x) @ self.keys.clone() * self.keys[0].exp()
            self.keys[:3] = x
            return y

    model, twin, run = twins(Queue())
    for x in randn(2, 3, 4):
        assert_same(step(run, model, x), step(twin, twin, x))


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(
    "draw",
    [
        functional.dropout,
        functional.gumbel_softmax,
        torch.randn_like,
        lambda x: torch.empty_like(x).uniform_(),
    ],
)
def test_each_draw_has_the_numbers_that_it_has_eagerly(draw, checkpoints):
    def noisy(x):
        return (x * draw(x)).sin() * draw(x)

    class Noisy(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return checkpoint(noisy, y, use_reentrant=False) if checkpoints else noisy(y)

    (model, twin, run), x = twins(Noisy(4, 4), fullgraph=True), randn(3, 4)
    assert_same(step(run, model, x), step(twin, twin, x))
    assert set(sd.torch.fallbacks().values()) == {"it draws random numbers"}


def test_assigning_to_slices_does_not_split_a_program():
    def f(x):
        y = x.sin()
        y[:, 1::2], y[-1] = x[:, :3], x[0]
        return y

    x = randn(4, 6)
    assert_same(compiled(f)(x), f(x))
    assert not sd.torch.fallbacks()


def test_a_size_wraps_beside_small_integers():
    def f(x):
        return x * len(x), x < len(x)

    run = compiled(f, dynamic=True)
    for size in (5, 300):
        x = torch.arange(size).to(torch.uint8)
        assert_same(run(x), f(x))


def test_interpolating_to_changing_sizes_stays_in_strida():
    model, twin, run = twins(
        nn.Sequential(nn.Conv2d(1, 2, 1), nn.Upsample((5, 7), mode="bilinear", align_corners=True)),
        dynamic=True,
    )
    for x in (randn(2, 1, 9, 8), randn(2, 1, 4, 11)):
        assert_same(step(run, model, x), step(twin, twin, x))
    assert not sd.torch.fallbacks()


def test_hooks_and_graph_breaks():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            y = self.first(x)
            y.register_hook(lambda dy: dy * 3)
            return self.second(y.tanh() if y.sum() > 0 else checkpoint(torch.sin, y, **modern))

    modern = {"use_reentrant": False}
    model, twin, run = twins(Branching())
    for each in (model, twin):
        each.first.register_forward_hook(lambda layer, inputs, y: y + inputs[0])
        each.second.register_full_backward_hook(lambda layer, dx, dy: (dx[0] * 2,))
        each.first.weight.register_hook(lambda dw: dw.clamp(-1, 1))
    for x in (randn(3, 4) + 5, randn(3, 4) - 5):
        assert_same(step(run, model, x), step(twin, twin, x))


def test_what_strida_lacks_stays_in_pytorch_and_is_listed():
    class Sorting(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x).lgamma()  # Its gradient reads a saved channels-last array.
            return y.view(len(y), -1).sort().values.tanh() + torch.rand(())

    (model, twin, run), x = twins(Sorting(3, 4, 3)), randn(2, 3, 6, 6)
    assert_same(step(run, model, x), step(twin, twin, x))
    left = sd.torch.fallbacks(clear=True)
    assert set(left) == {f"aten.{name}.default" for name in ("digamma", "lgamma", "rand", "sort")}
    assert "random" in left["aten.rand.default"] and not sd.torch.fallbacks()


def test_random_masks_do_not_split_a_program(traces):
    layers = [each for _ in range(3) for each in (nn.Linear(4, 4), nn.Dropout())]
    model, _, run = twins(nn.Sequential(*layers))
    step(run, model, randn(5, 4))
    assert len(traces) == 2


@pytest.mark.parametrize(
    "name, shapes",
    [
        ("resnet", [(8, 3, 32, 32), (5, 3, 32, 32), (3, 3, 32, 32), (7, 3, 32, 32)]),
        ("unet", [(2, 3, 8, 12), (2, 3, 20, 10), (2, 3, 14, 16), (2, 3, 6, 22)]),
        ("encoder with dropout", [(3, 7), (5, 9), (4, 13), (6, 6)]),
    ],
)
def test_new_shapes_are_traced_once(name, shapes, traces):
    model, twin, run = twins(MODELS[name][0]())
    for shape in shapes:
        x = torch.randint(20, shape) if len(shape) == 2 else randn(*shape)
        assert_same(step(run, model, x), step(twin, twin, x))
    assert len(traces) == 4  # Forward and backward, for the first shape and for all others.
    assert set(sd.torch.fallbacks()) <= {"aten.bernoulli.p"}


def test_numbers_that_change_or_depend_on_data():
    def f(x, n, scale):
        return (x[x > 0] * scale).sum() + n + x.shape[0] ** 0.5 * x.max().item()

    run = compiled(f, fullgraph=True)
    for size, n, scale in [(5, 2, 0.5), (7, 3, 1.5), (9, -4, 2.5)]:
        x = randn(size, 3)
        assert_same(run(x, n, scale), f(x, n, scale))


def test_autocast_gives_pytorchs_types_and_nearly_its_values():
    model, x = small(), torch.randn(2, 3, 8, 8)
    twin = copy.deepcopy(model)
    with torch.autocast("cpu"):
        assert_same(step(compiled(model), model, x), step(twin, twin, x), 0.05)


def test_another_device_stays_in_pytorch():
    y = compiled(small().to("meta"))(torch.empty(2, 3, 8, 8, device="meta"))
    assert y.is_meta and y.shape == (2, 5)
    assert "meta" in sd.torch.fallbacks()["aten.convolution.default"]


@pytest.mark.parametrize("index", [-1, 5])
def test_a_bad_index_is_refused(index):
    table, indices = torch.randn(5, 3), torch.tensor([0, index])
    for f in (functional.embedding, lambda indices, table: table.index_select(0, indices)):
        with pytest.raises(IndexError):
            compiled(f)(indices, table)


@pytest.mark.parametrize("options", [{"mode": "max-autotune"}, {"options": {"freeze": True}}])
def test_an_unknown_option_is_refused(options):
    with pytest.raises(Exception, match="only option is 'frozen'"):
        compiled(torch.sin, **options)(torch.ones(3))


def test_it_needs_no_import_no_compiler_and_no_threads_of_its_own():
    program = """
import os, torch
torch.set_num_threads(2)
model, x = torch.nn.Conv2d(8, 8, 3), torch.ones(4, 8, 64, 64)
model(x).sum().backward()
run = torch.compile(model, backend="strida")
before = len(os.listdir("/proc/self/task"))
run(x).sum().backward()
import strida, threading
print(len(os.listdir("/proc/self/task")) - before - (threading.active_count() - 1))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PATH": ""}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert int(done.stdout) <= 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_channels_last_average_and_a_roll_leave_nothing_to_pytorch(dynamic):
    def f(x):
        return torch.nn.functional.adaptive_avg_pool2d(x.roll(2, -1).sin(), 1) * 2

    run = compiled(f, dynamic=dynamic)
    for batch in (3, 5):
        x = torch.randn(batch, 6, 7, 4, dtype=torch.float64).permute(0, 3, 1, 2).requires_grad_()
        ours, theirs = ((y := g(x), torch.autograd.grad(y.cos().sum(), x)) for g in (run, f))
        assert_same(ours, theirs)
    assert not sd.torch.fallbacks()


def test_an_offset_into_an_inputs_storage_counts_from_its_start():
    def f(x):
        return x.as_strided((2, 3), (1, 2), 0) + 1

    run, memory = compiled(f), torch.arange(12.0)
    assert_same(run(memory[:6]), f(memory[:6]))
    assert_same(run(memory[4:10]), f(memory[4:10]))
