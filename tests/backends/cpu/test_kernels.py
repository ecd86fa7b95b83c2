"""Every kernel against the NumPy reference, over random geometry, types, strides and values.

Each array borders on a protected page, so a kernel that strays crashes the test.
"""

import collections
import itertools

import pytest

from tests.support.effort import draws
from tests.support.emulator import NEON, run_as_neon
from tests.support.kernels import TARGETS
from tests.support.problems import random_problem, random_unpooling

FORWARD = ["Rows", "Running", "Columns", "Spans", "Channels", "Ring"]
BACKWARD = [
    "AlongRows",
    "AlongSpans",
    "AcrossChannels",
    "Mirrored",
    "Upsampled",
    "Scattered",
    "Sparse",
    "RepeatedRows",
]
PER_SCHEDULE = {"Rows": 60, "Ring": 36, "AlongRows": 36}

each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
_found = collections.defaultdict(list)


def numbers_served_by(schedule, target, count):
    """Rare schedules get as many problems as common ones, and each target gets its own."""
    backward = schedule in BACKWARD
    key = (target, backward)
    numbers = _found.setdefault(key, itertools.count([*TARGETS, NEON].index(target) * 10**5))
    while len(_found[target, schedule]) < count:
        number = next(numbers)
        assert number % 10**5 < 9 * 10**4, f"no problems are served by {schedule}"
        config = random_problem(number, backward).launches(target)[0].config
        chosen = config.backward_schedule if backward else config.schedule
        _found[target, type(chosen).__name__].append(number)
    return _found[target, schedule][:count]


@each_target
@pytest.mark.parametrize("schedule", FORWARD + BACKWARD)
def test_pooling_agrees_with_the_reference(target, schedule, as_if_large):
    numbers = numbers_served_by(schedule, target, len(draws(PER_SCHEDULE.get(schedule, 16))))
    for iteration, number in enumerate(numbers):
        if iteration == len(numbers) // 2:
            as_if_large()
        problem = random_problem(number, backward=schedule in BACKWARD)
        problem.run(target)
        problem.check()


@each_target
def test_unpooling_agrees_with_the_reference(target):
    for number in draws(40):
        problem = random_unpooling(number)
        problem.run(target)
        problem.check()


@pytest.mark.parametrize("schedule", FORWARD + BACKWARD)
@pytest.mark.slow
def test_pooling_as_neon(schedule, as_if_large, tmp_path):
    as_if_large()
    for number in numbers_served_by(schedule, NEON, len(draws(6))):
        problem = random_problem(number, backward=schedule in BACKWARD)
        run_as_neon(problem, tmp_path)
        problem.check()


@pytest.mark.slow
def test_unpooling_as_neon(tmp_path):
    for number in range(5):
        problem = random_unpooling(number)
        run_as_neon(problem, tmp_path)
        problem.check()
