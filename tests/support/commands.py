"""The `strida` fixture, which runs commands in a folder of their own."""

import shlex
from pathlib import Path

import pytest

from strida.cli.main import main
from strida.volumes.folders import LOCK


class Command:
    """Runs `strida` in this process, where an exception that would be a traceback fails a test."""

    def __init__(self, capture):
        self.capture = capture

    def run(self, line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        return stop.value.code, *self.capture.readouterr()

    def succeeds(self, line):
        """What the command printed."""
        code, out, err = self.run(line)
        assert (code, err) == (0, "")
        return out

    def succeeds_or_notes(self, line):
        """What the command said that its result cannot hold."""
        code, _, err = self.run(line)
        assert code == 0 and all(each.startswith("note: ") for each in err.splitlines()), err
        return err

    def fails(self, line):
        """The error message, after checking that no file was made or changed."""
        before = folder_contents()
        code, out, err = self.run(line)
        assert code != 0
        assert out == ""
        assert folder_contents() == before
        return " ".join(err.replace("│", " ").split())


def folder_contents():
    """Without lock files, since any run clears away those that a killed one has left."""
    paths = (path for path in Path().rglob("*") if path.name != LOCK)
    return {path: path.is_file() and path.read_bytes() for path in paths}


@pytest.fixture
def strida(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return Command(capfd)
