"""Finds the extents at which a trace or a plan changes, from the guards that they record."""

import bisect
import functools
from contextlib import contextmanager
from unittest import mock

from strida.core.dims.scope import Scope, Visit


class Thresholds:
    """The guards of the sessions that run while it watches."""

    def __init__(self):
        self._visits, self._searched = [], set()

    @contextmanager
    def watching(self):
        original = Scope.visiting

        @contextmanager
        def visiting(scope, point=None):
            with original(scope, point) as visit:
                yield visit
            self._visits += [visit, scope.home]

        with mock.patch.object(Scope, "visiting", visiting):
            yield

    def around(self, extents, limits):
        """Both sides of each new guard that can be crossed from here, within the limits."""
        guards = {(v.scope, *item): None for v in self._visits for item in v.guards.items()}
        self._visits, found, paths = [], [], list(_paths(extents, limits))
        for key in [each for each in guards if each not in self._searched]:
            self._searched.add(key)
            for path in paths:
                found += _crossing(functools.partial(_passes, *key), path)
        return found


def _paths(extents, limits):
    """Each extent goes down alone, and up alone. Then they all go up, for the large thresholds."""
    for name, start in extents.items():
        yield [extents | {name: value} for value in range(start, 1, -1)]
        yield [extents | {name: value} for value in range(start, limits[name] + 1)]
    steps = max(limits.values())
    yield [
        {name: start + (limits[name] - start) * step // steps for name, start in extents.items()}
        for step in range(steps + 1)
    ]


def _passes(scope, number, guard, extents):
    """Symbols of one name with different values are told apart by underscores."""
    point = {x.number: extents.get(n.rstrip("_"), x.value) for n, x in scope.symbols.items()}
    return Visit(scope, point, {}).passes({number: guard})


def _crossing(passes, path):
    """Two neighbours that are judged differently, if the two ends are."""
    if (at_start := passes(path[0])) == passes(path[-1]):
        return []
    edge = bisect.bisect(path, False, key=lambda extents: passes(extents) != at_start)
    return path[edge - 1 : edge + 1]
