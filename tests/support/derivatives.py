"""One operator's gradient rules, applied without a tape."""

import strida as sd
from strida.core import dtypes
from strida.core.spec import Spec
from strida.ops.derivatives import Backward
from strida.ops.emitting import Operators
from strida.tensor.dispatch import emit


def backward_pass(name, inputs, attributes, dys):
    """Each input's gradient, or None. The rules are given only what they declare."""
    operator, specs = sd.ops.get(name), [Spec(x.shape, x.dtype) for x in inputs]
    wanted = [dtypes.is_float(x.dtype) for x in inputs]
    backward = Backward(operator.gradient, specs, attributes, wanted)
    results = operator.reference(inputs, backward.attributes)
    backward.inputs = {n: sd.asarray(inputs[n]) for n in backward.inputs_read()}
    backward.results = {n: sd.asarray(results[n]) for n in backward.results_read(len(results))}
    used, slices = [True] * len(dys), [None] * len(dys)
    return backward.run(Operators(emit), list(map(sd.asarray, dys)), used, slices)
