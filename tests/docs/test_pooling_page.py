import doctest
import inspect

import pytest

import strida as sd


@pytest.fixture
def page(pytestconfig):
    return pytestconfig.rootpath / "docs" / "pooling.md"


def test_the_examples_print_what_the_page_shows(page):
    failed, attempted = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert attempted > 0
    assert failed == 0


def test_every_function_and_option_is_described(page):
    text = page.read_text(encoding="utf-8")
    for name in sd.__all__:
        if name.endswith("pool"):
            assert f"`{name}" in text
            for parameter in inspect.signature(getattr(sd, name)).parameters.values():
                assert parameter.kind != parameter.KEYWORD_ONLY or f"`{parameter.name}`" in text
