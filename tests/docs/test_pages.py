import doctest
import inspect

import pytest

import strida as sd
from strida.onnx import listing
from strida.ops import registry


@pytest.mark.parametrize(
    "name",
    [
        "arrays.md",
        "compiling.md",
        pytest.param("devices.md", marks=pytest.mark.opencl),
        "filters.md",
        "graphs.md",
        "networks.md",
        "onnx.md",
        "pooling.md",
        pytest.param("pytorch.md", marks=pytest.mark.slow),
        "sessions.md",
        "training.md",
        "volumes.md",
    ],
)
def test_the_examples_print_what_the_page_shows(name, pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_OPERATORS", dict(registry._OPERATORS))
    page = pytestconfig.rootpath / "docs" / name
    failed, attempted = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert attempted > 0
    assert failed == 0


def test_every_pooling_function_and_option_is_described(pytestconfig):
    text = (pytestconfig.rootpath / "docs" / "pooling.md").read_text(encoding="utf-8")
    for name in sd.__all__:
        if name.endswith("pool"):
            assert f"`{name}" in text
            for parameter in inspect.signature(getattr(sd, name)).parameters.values():
                assert parameter.kind != parameter.KEYWORD_ONLY or f"`{parameter.name}`" in text


def test_the_table_of_onnx_operators_is_current(pytestconfig):
    assert (pytestconfig.rootpath / "docs" / "operators.md").read_text("utf-8") == listing.page()
