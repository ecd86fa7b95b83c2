import os
import tempfile

import pytest

import strida as sd
from strida.backends.cpu.codegen import target

pytest_plugins = ["tests.support.skips"]

# Two OpenCL devices, so that data has to travel between contexts.
os.environ["POCL_DEVICES"] = "pthread pthread"
os.environ["PYOPENCL_NO_CACHE"] = "1"


def pytest_addoption(parser):
    parser.addoption("--refresh-golden", action="store_true", help="rewrite tests/golden/*.txt")
    parser.addoption("--device", help="run only the tests of this device, such as cuda:0")


def pytest_configure(config):
    """Every run compiles afresh, and leaves the user's caches alone. Its workers share these."""
    if not hasattr(config, "workerinput"):
        for variable in ("STRIDA_CACHE_DIR", "POCL_CACHE_DIR"):
            folder = tempfile.TemporaryDirectory()
            config.add_cleanup(folder.cleanup)
            os.environ[variable] = folder.name


def pytest_generate_tests(metafunc):
    """A test with a `device` or a `gpu` runs on each kind of device that is present."""
    named = metafunc.config.getoption("device")
    present = [sd.device(named)] if named else sd.devices()
    kinds = {device.description: device for device in reversed(present)}
    for name in {"device", "gpu"} & set(metafunc.fixturenames):
        chosen = [device for device in kinds.values() if name == "device" or not device.is_host]
        cases = [
            pytest.param(device, id=device.name, marks=() if device.is_host else pytest.mark.slow)
            for device in chosen[::-1]
        ]
        metafunc.parametrize(name, cases or [pytest.param(None, marks=pytest.mark.slow)])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Kernels for a lesser processor than the host are slow tests, as those for a GPU are."""
    for item in items:
        chosen = _parameters(item).get("target")
        if isinstance(chosen, target.Target) and chosen != target.host():
            item.add_marker(pytest.mark.slow)
    if named := config.getoption("device"):
        items[:] = [item for item in items if _runs_on(item, named)]


def _runs_on(item, device):
    needs_cuda = item.get_closest_marker("cuda") and device.startswith("cuda")
    return needs_cuda or {"device", "gpu"} & set(_parameters(item))


def pytest_runtest_setup(item):
    lacks_opencl = item.get_closest_marker("opencl") and "opencl:1" not in _device_names()
    if lacks_opencl or _parameters(item).get("gpu", True) is None:
        pytest.skip("OpenCL needs PoCL: `make system-packages`")


def _device_names():
    return [device.name for device in sd.devices()]


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}
