import re
import subprocess
import sys

import pytest


@pytest.mark.long
def test_it_answers_a_question_and_stops(pytestconfig, tmp_path):
    script = pytestconfig.rootpath / "examples" / "generate_text.py"
    command = [sys.executable, script, "What is the capital of France?"]
    answer, _, rate = subprocess.check_output(command, cwd=tmp_path, text=True).rpartition("\n\n")
    assert answer.startswith("The capital of France is Paris.")
    assert int(re.fullmatch(r"(\d+) tokens, [\d.]+ tokens per second\n", rate)[1]) < 200
