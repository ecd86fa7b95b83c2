import os
import tempfile

import pytest

import strida as sd

# Two OpenCL devices, so that data has to travel between contexts.
os.environ["POCL_DEVICES"] = "pthread pthread"
os.environ["PYOPENCL_NO_CACHE"] = "1"
os.environ["POCL_CACHE_DIR"] = (_pocl_cache := tempfile.TemporaryDirectory()).name


def pytest_generate_tests(metafunc):
    """A test with a `device` or a `gpu` runs on each kind of device that is present."""
    kinds = {device.description: device for device in reversed(sd.devices())}
    for name in {"device", "gpu"} & set(metafunc.fixturenames):
        chosen = [device for device in kinds.values() if name == "device" or not device.is_host]
        assert chosen, "the tests need an OpenCL device; `make test` installs one"
        metafunc.parametrize(name, chosen[::-1], ids=lambda device: device.name)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Every run compiles afresh, and leaves the user's cache alone."""
    os.environ["STRIDA_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))
