"""Picks among a device's ways to run a step, by timing them. Results are kept on disk."""

import functools
import hashlib
import json
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from strida.compiler.lowering.emitter import BYTE, Case, Problem, only_case
from strida.core import settings
from strida.core.device import AnyArray, Device
from strida.core.dtypes import FLOAT32, Array
from strida.core.spec import Strided
from strida.kernel import cache
from strida.kernel.lang.calling import Launch
from strida.runtime.program import Program

ROUNDS = 7
ROUND_SECONDS = 5e-4
# Timings are noisy, so another choice must win by this much to replace the usual one.
MARGIN = 0.97


class Tuner:
    def __init__(self, device: Device, is_on: bool) -> None:
        self.device, self.is_on = device, is_on
        self.measured_ms: dict[Problem, float] = {}
        self._plans: dict[Problem, Sequence[Launch] | None] = {}

    def plan(self, problem: Problem) -> list[Case] | None:
        """The layers of a network often pose the same problem."""
        if (launches := self._plans.get(problem)) is None:
            launches = self._plans[problem] = self._choose(problem)
        return only_case(launches)

    def _choose(self, problem: Problem) -> Sequence[Launch] | None:
        usual: Sequence[Launch] | None = self.device.plan(*problem)
        if not self.is_on or usual is None or self.device.choices(problem.op) == 1:
            return usual
        key = hashlib.sha256(
            f"tuned {problem!r} {self.device.identity} {settings.allows_winograd()}".encode()
        ).hexdigest()
        if (entry := cache.read(key)) is None:
            entry = json.dumps(self._race(problem)).encode()
            cache.write(key, entry)
        choice, self.measured_ms[problem] = json.loads(entry)
        chosen: Sequence[Launch] | None = self.device.plan(*problem, choice)
        return chosen

    def _race(self, problem: Problem) -> tuple[int, float]:
        """The best choice and its milliseconds. Choices take turns, as noise comes in spells."""
        plans = [self.device.plan(*problem, n) for n in range(self.device.choices(problem.op))]
        distinct = {plans.index(launches): launches for launches in plans if launches}
        arrays = tuple(
            self.device.from_host(_stand_in(x)) for x in problem.inputs + problem.outputs
        )
        programs = {choice: self._trial(launches, arrays) for choice, launches in distinct.items()}
        best = dict.fromkeys(programs, math.inf)
        for _ in range(ROUNDS):
            for choice, program in programs.items():
                start, runs = time.perf_counter(), 0
                while (elapsed := time.perf_counter() - start) < ROUND_SECONDS or not runs:
                    program()
                    self.device.wait()
                    runs += 1
                best[choice] = min(best[choice], elapsed / runs * 1e3)
        winner = min(best, key=lambda choice: best[choice] / (MARGIN if choice else 1))
        return winner, best[winner]

    def _trial(self, launches: Sequence[Launch], given: tuple[AnyArray, ...]) -> Callable[[], None]:
        """Packing is left out, since it is mostly of constants."""
        arrays = list(given)

        def room(nbytes: int) -> AnyArray:
            return self.device.from_host(_stand_in(Strided((nbytes // 4 + 1,), FLOAT32, (1,))))

        if launches[0].packs:
            (operand, nbytes), launches = launches[0].packs, launches[1:]
            arrays[operand] = room(nbytes)
        arrays.append(room(launches[0].workspace_bytes))
        strided = [Strided.of(x) if self.device.is_host else x.strided for x in arrays]
        run = self.device.load(Program.of_launches(launches, strided))
        return functools.partial(run, tuple(arrays))


def _stand_in(strided: Strided) -> Array:
    """An array of ones with these strides, which starts on a cache line as pooled arrays do."""
    low, high = strided.span()
    # With at least one axis, so that a device does not take it for a number that it may share.
    memory = np.ones((high - low + 64) // strided.dtype.itemsize + 1, strided.dtype).view(BYTE)
    return strided.with_rank(max(len(strided.shape), 1)).over(
        memory, -memory.ctypes.data % 64 - low
    )
