"""The GPU check says what went wrong, and keeps to its time."""

import os

from benchmarks.gpu import __main__ as command


def outcome_of(code, limit):
    return command.run_stage(command.Stage("pooling", ["-c", code], 0), limit, dict(os.environ))


def test_a_stage_that_fails_keeps_its_output():
    outcome = outcome_of("print('so far'); raise SystemExit(3)", 60)
    assert (outcome.verdict, outcome.output) == ("failed with status 3", "so far")


def test_a_stage_that_hangs_is_stopped():
    outcome = outcome_of("import time; time.sleep(600)", command.STOPPING_SECONDS + 0.5)
    assert outcome.verdict == "stopped at the time limit"
