from concurrent.futures import ThreadPoolExecutor

import numpy as np

import strida as sd


def test_tensors_and_compiled_functions_outlive_their_plans(device):
    traces = []

    @sd.jit
    def doubled(x):
        traces.append(x.shape)
        return x * 2

    x = sd.asarray(np.arange(2**19, dtype=np.float32), device=device)
    before = doubled(x)
    sd.clear_caches()
    after = doubled(x + 1)
    assert len(traces) == 2
    np.testing.assert_array_equal(before, np.arange(2**19) * 2)
    np.testing.assert_array_equal(after, np.arange(2**19) * 2 + 2)


def test_other_threads_may_go_on_running():
    x = np.random.default_rng(0).random((1, 2, 256, 256))
    expected = x.reshape(1, 2, 128, 2, 128, 2).max((3, 5))

    def work(number):
        if number % 5 == 0:
            sd.clear_caches()
        return sd.max_pool(x + number, 2)

    with ThreadPoolExecutor(4) as threads:
        for number, y in enumerate(threads.map(work, range(60))):
            np.testing.assert_array_equal(y, expected + number)
