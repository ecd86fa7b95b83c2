"""Whole networks on a GPU agree with the CPU, and take no host step. None needs a download."""

from unittest import mock

import numpy as np
import pytest

import strida as sd
from benchmarks import trainers
from benchmarks.architectures import with_random_weights
from strida.onnx.runner import Runner
from strida.runtime import host_calls
from strida.transforms import trees
from tests.support import decoder
from tests.support.dynamic import counting
from tests.support.gpus import guarded_if_possible, watching_kernels
from tests.support.onnx_models import fed, from_pytorch


@pytest.fixture
def guarded(gpu):
    """A host step fails the test."""
    refuse = mock.Mock(side_effect=AssertionError("a host step"))
    with mock.patch.object(host_calls, "results_of", refuse):
        with mock.patch.object(Runner, "_host_step", refuse):
            yield guarded_if_possible(gpu)


def assert_near(result, expected):
    expected = np.array(expected)
    np.testing.assert_allclose(np.array(result), expected, atol=1e-4 * np.abs(expected).max())


def test_mobilenet_v3(gpu, guarded):
    network, picture = with_random_weights("mobilenet-v3")
    model = from_pytorch(network, x := picture[..., :96, :96].numpy())
    with watching_kernels(guarded) as kernels:
        (y,) = fed(sd.onnx.InferenceSession(model, device=guarded), [x])
    assert_near(y, *fed(sd.onnx.InferenceSession(model), [x]))
    assert "conv.depthwise" in kernels and "conv.direct" not in kernels


def test_a_training_step(gpu, guarded):
    def network(layers, x):
        x = layers.max_pool(layers.relu(layers.batch_norm(layers.conv(x, 16, 3))), 3, 2, 1)
        x = layers.conv(layers.conv(x, 16, 3, groups=16), 24, 3, 2, has_bias=True)
        return layers.linear(layers.relu(x).mean((2, 3)), 10)

    task = trainers.Task(network, (4, 3, 16, 16))
    trainer = trainers.InStrida(task)
    leaves, structure = trees.flatten(arguments := [*trainer.state, *task.batch()])
    moved = trees.unflatten(structure, [sd.asarray(np.array(x), device=guarded) for x in leaves])
    results, expected = (trees.flatten(trainer.step(*each))[0] for each in (moved, arguments))
    assert {y.device for y in results} == {guarded}
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted)


def greedy_logits(session, device, count, caches=None):
    """With I/O binding. `caches` are buffers to update in place, or else the caches grow."""
    binding, tokens, total = session.io_binding(), np.arange(20)[None], 0
    kind, _, number = device.name.partition(":")
    empty = np.zeros((1, decoder.KEY_HEADS, 0, decoder.HEAD), np.float32)
    pasts = caches or [sd.onnx.OrtValue.ortvalue_from_numpy(empty)] * len(decoder.CACHES)
    binding.bind_output("logits")
    for _ in range(count):
        total += tokens.size
        binding.bind_cpu_input("tokens", tokens)
        binding.bind_cpu_input("mask", np.ones((1, total), np.int64))
        for name, past in zip(decoder.CACHES, pasts, strict=True):
            binding.bind_ortvalue_input(f"past_{name}", past)
            if caches:
                binding.bind_ortvalue_output(f"present_{name}", past)
            else:
                binding.bind_output(f"present_{name}", kind, int(number or 0))
        session.run_with_iobinding(binding)
        logits, *pasts = binding.get_outputs()
        tokens = logits.numpy()[:, -1:].argmax(-1)
        yield logits.numpy().copy()


@pytest.mark.parametrize("is_in_place", [False, True], ids=["growing", "in place"])
def test_ten_tokens_of_a_decoder_whose_cache_stays_on_the_device(gpu, guarded, is_in_place):
    model, cpu = decoder.decoder(), sd.device("cpu")
    expected = list(greedy_logits(sd.onnx.InferenceSession(model), cpu, 11))
    shape, caches = (1, decoder.KEY_HEADS, decoder.LONGEST, decoder.HEAD), None
    if is_in_place:
        caches = [sd.onnx.OrtValue(sd.zeros(shape, dtype="f4", device=guarded)) for _ in range(4)]
    session = sd.onnx.InferenceSession(model, device=guarded)
    transfers = []
    with mock.patch("strida.onnx.memory_info.device", lambda name: guarded if ":" in name else cpu):
        with counting() as counts, watching_kernels(guarded) as kernels:
            steps = greedy_logits(session, guarded, 11, caches)
            for logits, wanted in zip(steps, expected, strict=True):
                assert_near(logits, wanted)
                transfers.append((guarded.uploads, guarded.downloads))
    # The tokens and the mask go up, and the logits come down.
    assert (np.diff(transfers[2:], axis=0) == (2, 1)).all()
    assert counts["traces"] == 2 and {"attention", "gemm.dequantized"} <= set(kernels)
