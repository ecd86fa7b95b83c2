"""torch.compile, specialised for each shape and thread count."""

import numpy as np
import torch
import torch._inductor.config

from benchmarks.cases import Case
from benchmarks.peers.with_torch import pooling
from benchmarks.timing import Call

# A pool of compiler processes would still be starting up while the first cases are timed.
torch._inductor.config.compile_threads = 1


def forward(case: Case, x: np.ndarray, threads: int) -> Call:
    torch.set_num_threads(threads)
    # All cases share a few code objects, and after eight recompilations of one PyTorch would
    # quietly run it eagerly. The reset prevents that, and `fullgraph` makes any fallback an error.
    torch.compiler.reset()
    # The thread count is written into the generated loops, so it must be in the disk cache's key.
    options = {"cpp.threads": threads}
    compiled = torch.compile(pooling(case), dynamic=False, fullgraph=True, options=options)
    tensor = torch.from_numpy(x)
    return lambda: compiled(tensor)
