import pytest

import strida as sd
from strida.backends.cpu.codegen import target
from tests.support.kernels import python

OLD_HOST = target.Target("x86_64-unknown-linux-gnu", "nehalem", target.X86_PROCESSORS["nehalem"])


def test_an_unknown_processor_is_refused(monkeypatch):
    monkeypatch.setenv("STRIDA_CPU", "pentium")
    with pytest.raises(sd.DeviceError, match="STRIDA_CPU is 'pentium', but must be one of"):
        target.current()


def test_a_processor_beyond_the_host_is_refused(monkeypatch):
    monkeypatch.setattr(target, "host", lambda: OLD_HOST)
    with pytest.raises(sd.DeviceError, match="lacks avx, avx2"):
        target.named("haswell")


def test_the_least_processor_gets_only_its_own_registers():
    least = "x86-64" if target.host().is_x86 else "generic"
    script = "assert sd.max_pool(np.arange(99.0), 3, layout='L').tolist() == list(range(2, 99, 3))"
    printed = python(script, STRIDA_CPU=least, STRIDA_DEBUG=4).stderr
    _, _interpreter, kernel = printed.split("target triple")
    assert ".globl" in kernel
    assert "ymm" not in kernel
    assert "zmm" not in kernel
