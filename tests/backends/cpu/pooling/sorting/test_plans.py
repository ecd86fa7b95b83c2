import collections

import pytest

from tests.support.effort import draws
from tests.support.emulator import run_as_neon
from tests.support.kernels import TARGETS
from tests.support.problems import random_sliding_median, random_sorting


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_sorting_agrees_with_the_reference(target, as_if_large):
    for number in (numbers := draws(40)):
        if number == len(numbers) * 5 // 6:
            as_if_large()
        problem = random_sorting(number + 1000 * TARGETS.index(target))
        problem.run(target)
        problem.check()


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_the_random_problems_reach_both_ways_of_sorting(target):
    """Planning is quick, so it takes all the problems at any effort."""
    schedules = collections.Counter()
    for number in range(40):
        problem = random_sorting(number + 1000 * TARGETS.index(target))
        is_gradient = problem.operator.endswith("_grad")
        config = problem.launches(target)[0].config
        schedules["gradient" if is_gradient else type(config.schedule).__name__] += 1
    assert min(schedules["InRegisters"], schedules["InMemory"]) >= schedules.total() / 5


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
@pytest.mark.slow
def test_rows_made_in_groups_agree_with_the_reference(target, as_if_large):
    groups = set()
    for number in range(23):
        if number == 15:
            as_if_large()
        problem = random_sliding_median(number + 100 * TARGETS.index(target))
        groups.add(problem.launches(target)[0].config.schedule.group)
        problem.run(target)
        problem.check()
    assert groups >= {2, 6}


@pytest.mark.slow
def test_sorting_as_neon(tmp_path):
    for number in range(12):
        problem = random_sorting(number)
        run_as_neon(problem, tmp_path)
        problem.check()
