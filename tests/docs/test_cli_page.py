import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import tifffile
import typer
from PIL import Image

from strida.cli.main import application, main
from strida.volumes.formats.outputs import FORMATS


@pytest.fixture
def text(pytestconfig):
    return (pytestconfig.rootpath / "docs" / "cli.md").read_text(encoding="utf-8")


def test_the_example_commands_run(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 6), "teal").save("photo.jpg")
    np.save("x.npy", np.ones((1, 2, 14, 14), np.float32))
    np.save("dy.npy", np.ones((1, 2, 7, 7), np.float32))
    tifffile.imwrite("stack.tif", np.ones((5, 8, 8), np.uint16))
    np.save("heights.npy", np.ones((8, 8), np.int16))
    commands = re.findall(r"^strida ((?:pool|downsample) .* -o (\S+).*)$", text, re.MULTILINE)
    assert commands
    for line, output in commands:
        with pytest.raises(SystemExit, match=r"^0$"):
            main(shlex.split(line))
        assert Path(output).exists()


def test_every_option_and_format_is_described(text, pytestconfig):
    text += (pytestconfig.rootpath / "docs" / "formats.md").read_text(encoding="utf-8")
    commands = typer.main.get_command(application(None)).commands
    parameters = [x for name in ("pool", "downsample") for x in commands[name].params]
    flags = [flag for parameter in parameters for flag in parameter.opts if flag.startswith("-")]
    assert [
        name for name in [*flags, *(x.suffix for x in FORMATS)] if f"`{name}`" not in text
    ] == []
