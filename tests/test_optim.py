import numpy as np
import pytest
import torch

import strida as sd
from benchmarks import trainers
from strida.backends.cpu import loader
from strida.runtime.executable import Executable
from strida.transforms import trees
from tests.support.graphs import assert_same, step_names

RNG = np.random.default_rng(0)
SETTINGS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.5, "nesterov": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.2, "betas": (0.0, 0.9), "eps": 0.01}),
]


@pytest.mark.parametrize(("name", "options"), SETTINGS)
@pytest.mark.slow
def test_the_formulas_are_pytorchs(name, options, device):
    arrays = [RNG.normal(size=(3, 5)).astype("f4"), RNG.normal(size=4)]
    leaves = list(map(torch.tensor, arrays))
    ours, theirs = getattr(sd.optim, name)(**options), getattr(torch.optim, name)(leaves, **options)
    params = [sd.asarray(array, device=device) for array in arrays]
    state = ours.init(params)
    for step in range(12):
        grads, lr = [RNG.normal(size=x.shape).astype(x.dtype) for x in arrays], None
        for leaf, grad in zip(leaves, grads, strict=True):
            leaf.grad = torch.tensor(grad)
        if step > 5:
            lr = theirs.param_groups[0]["lr"] = 0.3 / step
        theirs.step()
        params, state = ours.update(
            params, [sd.asarray(g, device=device) for g in grads], state, lr
        )
    assert_same(params, leaves)
    assert int(state["step"]) == 12


def test_half_weights_keep_a_wide_state_and_none_is_left_alone():
    optimiser, params = sd.optim.AdamW(0.5), {"a": np.ones(2, "f2"), "b": np.ones(2, "f2")}
    moved, state = optimiser.update(params, {"b": None, "a": params["a"]}, optimiser.init(params))
    assert_same([moved["a"], moved["b"]], [np.full(2, 0.495, "f2"), params["b"]])
    assert state["mean"]["a"].dtype == sd.float32


def test_a_weight_that_was_frozen_starts_as_a_new_one_does():
    optimiser, params = (
        sd.optim.AdamW(0.1, weight_decay=0),
        {"body": [np.ones(1)], "head": np.ones(1)},
    )
    state = optimiser.init(params)
    for body in [None] * 50 + [[np.ones(1)]]:
        params, state = optimiser.update(params, {"body": body, "head": np.ones(1)}, state)
    assert params["body"][0].item() == pytest.approx(0.9)


def test_a_memory_does_not_linger_among_the_subnormal_numbers():
    w, optimiser = np.ones(1, "f4"), sd.optim.SGD(0.1, 0.9)
    state = {"step": 5, "velocity": np.float32([1e-44])}
    assert optimiser.update(w, w * 0, state)[1]["velocity"].tolist() == [0]


def gradients_of_both(ours, theirs, batch):
    found, _ = sd.jit(sd.grad(ours.loss, has_aux=True))(*ours.state[:2], *batch)
    wanted = torch.autograd.grad(theirs.loss(*batch), theirs.weights)
    return [(np.asarray(a), b.numpy()) for a, b in zip(found, wanted, strict=True)]


@pytest.mark.parametrize(
    ("network", "tolerance"),
    [
        (trainers.small_vgg, 1e-10),
        pytest.param(trainers.resnet18, 1e-6, marks=pytest.mark.long),
        (trainers.small_mobilenet, 1e-6),
    ],
)
@pytest.mark.slow
def test_gradients_and_twenty_losses_agree_with_pytorch(network, tolerance):
    task = trainers.Task(network, (8, 3, 32, 32), "float64")
    ours, theirs = trainers.InStrida(task), trainers.InPyTorch(task)
    for found, wanted in gradients_of_both(ours, theirs, task.batch()):
        np.testing.assert_allclose(found, wanted, 0, tolerance * np.abs(wanted).max() + 1e-12)
    losses = [[step(*task.batch(seed)) for seed in range(20)] for step in (ours, theirs)]
    np.testing.assert_allclose(*losses, tolerance)
    np.testing.assert_allclose(*(each[:5] for each in losses), tolerance / 100)


@pytest.mark.slow
def test_each_of_twenty_float32_steps_agrees_with_pytorch_in_float64():
    """Rounding now and then tips a relu or a maximum, in a way that depends on the processor.

    That moves a gradient by a percent or two, and two runs drift apart from there, PyTorch's own
    too. So each step starts from the same weights, and a few may tip.
    """
    task = trainers.Task(trainers.small_vgg, (8, 3, 32, 32))
    ours, theirs = trainers.InStrida(task), trainers.InPyTorch(task._replace(dtype="float64"))
    errors = []
    for batch in map(task.batch, range(20)):
        for weight, value in zip(theirs.weights, ours.state[0], strict=True):
            weight.data = torch.from_numpy(np.array(value, np.float64))
        pairs = gradients_of_both(ours, theirs, batch)
        errors.append(max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs))
        assert ours(*batch) == pytest.approx(theirs.loss(*batch).item(), rel=1e-6)
    assert np.median(errors) < 2e-5


OPTIMISER = sd.optim.AdamW(0.01)
X, LABELS = RNG.normal(size=(16, 8, 12, 12)).astype("f4"), RNG.integers(0, 5, 16)


def untrained():
    params = {
        "conv": sd.nn.kaiming_normal((16, 8, 3, 3), seed=0),
        "head": sd.nn.kaiming_normal((5, 576), seed=1),
    }
    running = sd.zeros(16, dtype=sd.float32), sd.ones(16, dtype=sd.float32)
    return params, running, OPTIMISER.init(params)


def step(params, running, state, x, seed=0, lr=0.01):
    def loss(params):
        y, moved = sd.nn.batch_norm(
            sd.nn.conv(x, params["conv"], padding=1), *running, training=True
        )
        y = sd.nn.dropout(
            sd.max_pool(sd.nn.relu(y), 2).reshape(16, -1), 0.3, seed=(seed, state["step"])
        )
        return sd.nn.cross_entropy(sd.nn.linear(y, params["head"]), LABELS), moved

    grads, running = sd.grad(loss, has_aux=True)(params)
    params, state = OPTIMISER.update(params, grads, state, lr)
    return params, running, state


def trained(run, steps, **options):
    compiled = sd.jit(step)
    for _ in range(steps):
        run = compiled(*run, X, **options)
    return run


def bits(run):
    return [np.asarray(leaf).tobytes() for leaf in trees.flatten(run)[0]]


def test_runs_repeat_bit_for_bit_on_any_threads_and_from_a_checkpoint(tmp_path):
    unbroken = bits(trained(untrained(), 6))
    with sd.device("cpu").using_threads(3):
        sd.save_checkpoint(tmp_path / "run", trained(untrained(), 3))
    assert bits(trained(sd.load_checkpoint(tmp_path / "run"), 3)) == unbroken
    assert bits(trained(untrained(), 6, seed=1)) != unbroken


def test_a_step_without_jit_agrees():
    assert_same(*(trees.flatten(f(*untrained(), X)[1:])[0] for f in (step, sd.jit(step))))


def test_a_step_is_one_program_and_new_seeds_and_rates_compile_nothing(monkeypatch):
    compiled, w = sd.jit(step), np.ones(3, "f4")
    run, state = compiled(*untrained(), X, 0, 0.1), sd.optim.SGD(0.1).init(w)
    sd.optim.SGD(0.1).update(w, w, state)
    sd.nn.dropout(X, 0.5, seed=0)
    (entry,) = compiled._specialisations.values()
    assert not entry.compiled.for_dense_inputs().has_host_calls
    monkeypatch.setattr(Executable, "__init__", None)
    monkeypatch.setattr(loader, "compile_kernels", None)
    for n in range(1, 4):
        run = compiled(*run, X, n, 0.1 / n)
        sd.optim.SGD(n).update(w, w, state)
        sd.nn.dropout(X, 0.5, seed=n)


def test_poolings_gradient_takes_in_the_relu_before_it():
    gradient = sd.grad(lambda x: sd.sum(sd.max_pool(sd.nn.relu(x), 2) ** 2))
    assert step_names(gradient, X)[-1].endswith("max_pool_grad > where")


W = {"w": np.ones(3, "f4")}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sd.optim.SGD(-1), "SGD: lr must be a number from 0"),
        (lambda: sd.optim.AdamW(betas=(0.9, 1)), "AdamW: each of betas .* below 1"),
        (lambda: OPTIMISER.update(W, W, OPTIMISER.init(W), float("nan")), "lr must be"),
        (lambda: OPTIMISER.update(W, W, OPTIMISER.init(W), np.ones(3)), "lr must be"),
        (lambda: OPTIMISER.update(W, {}, OPTIMISER.init(W)), r"grads must be a dict .*\['w'\]"),
        (
            lambda: OPTIMISER.update(W, {"w": np.ones(1)}, OPTIMISER.init(W)),
            r"grads\['w'\] has shape",
        ),
        (lambda: OPTIMISER.update(W, W, sd.optim.SGD(1).init(W)), "the state must be a dict with"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(sd.StridaError, match=message):
        call()
