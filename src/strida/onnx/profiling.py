"""Joins the profiles of a run's segments, and of the nodes between them."""

import dataclasses
import time
from collections.abc import Callable

from strida.compiler.profile import Profile, StepProfile, measure
from strida.onnx.description import OnnxNode
from strida.onnx.importer import Values
from strida.onnx.runner import RunHooks
from strida.onnx.segments import SegmentCall
from strida.tensor.tensor import Tensor
from strida.transforms import trees


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in trees.flatten(tree)[0] if isinstance(leaf, Tensor)]


class Profiler(RunHooks):
    def __init__(self) -> None:
        self.steps: list[StepProfile] = []

    def segment(self, call: SegmentCall) -> Values:
        self.steps += measure(call.executable, call.inputs).steps
        return call.run()

    def host_step(self, node: OnnxNode, run: Callable[[], Values]) -> Values:
        run()  # It may compile.
        start = time.perf_counter()
        results = run()
        ms, made = (time.perf_counter() - start) * 1e3, _tensors(results)
        shape, rate = made[0].shape if made else (), sum(y.nbytes for y in made) / ms / 1e6
        self.steps.append(StepProfile(node.op, shape, ms, 0, rate, None, is_host=True))
        return results

    def profile(self) -> Profile:
        total = sum(step.ms for step in self.steps)
        return Profile(tuple(dataclasses.replace(s, share=s.ms / total) for s in self.steps))
