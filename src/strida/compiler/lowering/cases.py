"""Plans steps whose extents are symbolic.

A planner chooses among kernels by thresholds, and each layer of a network crosses them at other
sizes. As guards of the whole program, these choices would multiply. So a step keeps all the plans
that were made for it, as *cases*, and each run takes the one whose guards pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

from strida.compiler.lowering.emitter import Case, Problem
from strida.core.device import Device
from strida.core.dims import Scope
from strida.core.dims.binding import as_condition
from strida.core.dims.scope import Guards
from strida.core.dims.substitution import Form, specialised
from strida.kernel.lang.calling import Launch

MOST_CASES = 16  # Of one step. A planner that specialises makes one for each shape.


class _Plan(NamedTuple):
    guards: Guards
    launches: Sequence[Launch] | None


class SymbolicPlanner:
    """It remembers the plans of one function, from one lowering to the next."""

    def __init__(self, device: Device, scope: Scope) -> None:
        self._device, self._scope = device, scope
        self._plans: dict[Form, list[_Plan]] = {}

    def cases(self, problem: Problem) -> list[Case] | None:
        """The guards that make one of them apply join those of the current visit."""
        visit, known = self._scope.visit, self._plans.setdefault(Form(problem), [])
        current = next((plan for plan in known if visit.passes(plan.guards)), None)
        if current is None:
            known[:] = [*known[1 - MOST_CASES :], current := self._planned(problem)]
        if current.launches is None or len(known) == 1:
            visit.require_all(current.guards)
            return None if current.launches is None else [Case(current.launches)]
        # The planner is one decision tree, so no two of them apply at once.
        cases = [
            Case(plan.launches, as_condition(self._scope, plan.guards))
            for plan in known
            if plan.launches is not None
        ]
        is_covered = bool(sum(case.condition for case in cases))  # This records the guard.
        assert is_covered
        return cases

    def _planned(self, problem: Problem) -> _Plan:
        with self._scope.visiting() as visit:
            launches = self._device.plan(*problem)
            if launches is not None:
                launches = [each._replace(config=specialised(each.config)) for each in launches]
                if any(self._hides_dims(each.config) for each in launches):
                    launches = self._device.plan(*specialised(problem))
        return _Plan(visit.guards, launches)

    def _hides_dims(self, config: object) -> bool:
        """A kernel must not depend on an expression, and a hash finds one in any kind of object."""
        with self._scope.visiting() as visit:
            hash(config)
        return bool(visit.guards)
