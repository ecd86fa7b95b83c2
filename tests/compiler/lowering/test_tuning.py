import numpy as np

import strida as sd
from strida.compiler.lowering.tuning import Tuner
from tests.support.graphs import assert_same


def f(x):
    return sd.sum(sd.max_pool(x, 2) @ x[0, 0, :20])


def test_each_problem_is_timed_once_and_then_read_from_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("STRIDA_CACHE_DIR", str(tmp_path))
    races, race = [], Tuner._race
    monkeypatch.setattr(Tuner, "_race", lambda self, p: races.append(p.op) or race(self, p))
    x = np.random.default_rng(0).random((2, 3, 40, 40), np.float32)

    assert_same([sd.jit(f, tune=True)(x)], [f(x)])
    assert races == ["max_pool", "matmul", "loop_fusion"]
    assert sd.jit(f, tune=True).program(x).estimated_ms > 0
    assert len(races) == 3
    sd.jit(f, tune=True)(x[:, :, ::-1])  # Other strides.
    assert "max_pool" in races[3:]
