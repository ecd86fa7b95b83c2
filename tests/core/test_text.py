import numpy as np
import onnx
import pytest
from onnx import helper

import strida as sd
from strida.cli.main import main

NAME = "[bold]\x1b]0;x\x07\x9b2J\u202e:smile: é"
SHOWN = "[bold]\\x1b]0;x\\x07\\x9b2J\\u202e:smile: é"


@pytest.mark.parametrize(
    ("command", "op"),
    [("inspect", "Neg"), ("inspect", NAME), ("run", "Neg"), ("run", NAME), ("profile", NAME)],
)
def test_a_models_names_are_plain_text_in_the_terminal(command, op, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [NAME]) for name in ("x", NAME)
    )
    graph = helper.make_graph([helper.make_node(op, ["x"], [NAME], name=NAME)], NAME, [x], [y])
    onnx.save(helper.make_model(graph, producer_name=NAME), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.ones(2, "f4"))
    with pytest.raises(SystemExit):
        main([command, str(tmp_path / "m.onnx"), *[str(tmp_path / "x.npy")] * (command == "run")])
    printed = "".join(capfd.readouterr())
    assert SHOWN in printed and printed.replace("\n", "").isprintable()


def test_names_are_plain_text_in_dot():
    graph = sd.Graph()
    graph.output("\ud800", graph.input(NAME, (1,)))
    assert SHOWN.replace("\\", "\\\\") in graph.to_dot() and graph.to_dot().encode()
