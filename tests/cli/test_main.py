import subprocess
import sys
from pathlib import Path

import numpy as np

import strida as sd
from strida.compiler.coverage import compiles


def test_version(strida):
    assert strida.succeeds("--version") == f"strida {sd.__version__}\n"


def test_help_lists_the_commands(strida):
    assert {"pool", "ops", "devices"} <= set(strida.succeeds("--help").split())


def test_ops_has_a_row_for_each_operator(strida, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    rows = {line.split()[0]: line for line in strida.succeeds("ops").splitlines()[2:]}
    assert list(rows) == sd.ops.names()
    assert sd.ops.get("max_pool").summary in rows["max_pool"]
    assert "dy, x, y" in rows["max_pool"]
    for name, row in rows.items():
        assert ("cpu" in row) == compiles(name, sd.device("cpu"))


def test_devices_describes_the_processor(strida):
    cpu = sd.device("cpu")
    assert f"cpu {cpu.description}" in " ".join(strida.succeeds("devices").split())


def test_running_out_of_memory_is_a_message(strida, monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    monkeypatch.setattr("strida.cli.pool.emit", exhausted)
    np.save("x.npy", np.zeros((1, 1, 4)))
    assert "out of memory" in strida.fails("pool x.npy --window 2 -o y.npy")


def test_the_installed_command_fails_with_one_line(tmp_path):
    program = Path(sys.executable).with_name("strida")
    line = [program, "pool", "absent.npy", "--window", "2", "-o", "y.npy"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == "error: cannot read absent.npy: No such file or directory\n"


def test_ops_says_which_operators_have_kernels(strida):
    rows = {line.split()[0]: line.split() for line in strida.succeeds("ops").splitlines()[2:]}
    assert [rows[name][-1] == "-" for name in ("add", "mean", "sort")] == [False, False, True]
