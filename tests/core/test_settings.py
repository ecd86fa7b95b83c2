import pytest

import strida as sd
from strida.core import settings


@pytest.mark.parametrize(("text", "level"), [("", 0), ("3", 3), (" 1 ", 1)])
def test_a_level_is_read_from_the_environment(monkeypatch, text, level):
    monkeypatch.setenv("STRIDA_DEBUG", text)
    assert settings.debug_level() == level


@pytest.mark.parametrize("text", ["yes", "-1", "1.5"])
def test_a_bad_setting_is_named(monkeypatch, text):
    monkeypatch.setenv("STRIDA_DEBUG", text)
    with pytest.raises(sd.ArgumentError, match=f"STRIDA_DEBUG must be .* not '{text}'"):
        settings.debug_level()
