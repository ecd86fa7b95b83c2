"""The call that docs/architecture.md follows through the compiler. Run it with STRIDA_DEBUG=2."""

import numpy as np

import strida as sd

w = np.ones((64, 64), np.float32)
f = sd.jit(lambda x: sd.mean(sd.nn.relu(x @ w), axis=1))
print(f(np.ones((8, 64), np.float32)))
