"""Pooling, matmul and ResNet-50 on a GPU, beside PyTorch in float32 with TF32 off."""

import importlib
import sys
from typing import Any

import numpy as np

import strida as sd
from benchmarks import calls, peers
from benchmarks.arrays import noise
from benchmarks.cases import Case, selected_cases
from benchmarks.checks import SUM_TOLERANCE, check_close
from benchmarks.gpu.resnet import ResNet50
from benchmarks.gpu.timers import best_times, timer_for
from benchmarks.options import Options
from benchmarks.report import Report, Table, milliseconds
from benchmarks.timing import Call

# M, K and N, with M for each item of the batch: a transformer's layers, and a square at batch 32.
PRODUCTS = ((128, 768, 768), (128, 768, 3072), (128, 3072, 768), (64, 2048, 2048))
RATIOS = {"vs PyTorch": min, "of copy": min}
NOTE = (
    "The data is float32 and on the device, and results are checked against strida's on the CPU. "
    "\"vs PyTorch\" is PyTorch's time over strida's, so higher is better. "
)
COPY_NOTE = '"of copy" is the time of a copy on the device of as many bytes, over strida\'s. '


class Race:
    """PyTorch has no OpenCL, so against such a device it runs on the CPU."""

    def __init__(self, options: Options, report: Report) -> None:
        self.options, self.report, self.device = options, report, sd.device(options.device)
        self.timer, self.threads = timer_for(self.device), sd.get_num_threads()
        self.peer_device = self.device.name if self.device.name.startswith("cuda") else "cpu"
        self.torch = _load_torch(self.peer_device) if "torch" in options.peers else None

    def table(self, title: str, note: str = "") -> Table:
        peer = f"PyTorch {self.torch.__version__} runs on {self.peer_device}." if self.torch else ""
        return self.report.table(f"{title}, {self.device.description}", NOTE + note + peer, RATIOS)

    def figures(self, contenders: dict[str, Call], flops: float = 0) -> dict[str, float]:
        """PyTorch may enter in several forms, of which the best counts."""
        timed = best_times(contenders, self.timer)
        seconds = {name: s for name, s in timed.items() if not name.startswith("PyTorch")}
        if self.torch:
            seconds["PyTorch"] = min(s for name, s in timed.items() if name not in seconds)
        titles = {"PyTorch": "vs PyTorch", "copy": "of copy"}
        ratios = {titles[n]: s / seconds["strida"] for n, s in seconds.items() if n in titles}
        rate = {"GFLOP/s": flops / seconds["strida"] / 1e9} if flops else {}
        return milliseconds(seconds) | rate | ratios

    def ours(self, array: np.ndarray) -> Any:
        return sd.asarray(array, device=self.device)

    def theirs(self, array: np.ndarray) -> Any:
        return self.torch.from_numpy(array).to(self.peer_device)

    def pooling(self) -> None:
        for title, is_training in (("forward", False), ("forward plus backward", True)):
            table = self.table(f"Pooling {title}", COPY_NOTE)
            for case in selected_cases(self.options):
                contenders = self._pooling_contenders(case, is_training)
                table.add(case.name, self.figures(contenders), case.groups)
            table.print_summary()

    def _pooling_contenders(self, case: Case, is_training: bool) -> dict[str, Call]:
        x, dy = case.make_input(), case.make_output_gradient()

        def in_strida(x: Any, dy: Any) -> Call:
            if is_training:
                return calls.forward_and_backward(case.layer, x, dy)
            pool = calls.forward(case.layer, x)
            return lambda: (pool(),)

        found = {"strida": in_strida(self.ours(x), self.ours(dy))}
        for result, wanted in zip(found["strida"](), in_strida(x, dy)(), strict=True):
            check_close(case.name, result.to_device("cpu"), wanted, SUM_TOLERANCE)
        if self.torch:
            peer, arrays = peers.load("torch"), [x, dy] if is_training else [x]
            call = peer.forward_and_backward if is_training else peer.forward
            found["PyTorch"] = _warm(call(case, *arrays, self.threads, self.peer_device))
        # A copy reads and writes, so half of the bytes are enough.
        nbytes = (x.nbytes + dy.nbytes) * (1 + is_training) // 2
        return found | {"copy": _warm(_copier(self.device, nbytes))}

    def matmul(self) -> None:
        table = self.table("Matmul")
        for batch in self.options.batches:
            for rows, depth, columns in PRODUCTS:
                if self.options.selects(name := f"matmul {batch * rows}x{depth}x{columns}"):
                    a, b = noise((batch * rows, depth)), noise((depth, columns))
                    contenders = self._matmul_contenders(name, a, b)
                    table.add(name, self.figures(contenders, 2 * a.size * columns))
        table.print_summary()

    def _matmul_contenders(self, name: str, a: np.ndarray, b: np.ndarray) -> dict[str, Call]:
        left, right = self.ours(a), self.ours(b)
        _check_relative(name, left @ right, sd.asarray(a) @ b)
        if not self.torch:
            return {"strida": lambda: left @ right}
        operands = self.theirs(a), self.theirs(b)
        return {"strida": lambda: left @ right, "PyTorch": _warm(lambda: operands[0] @ operands[1])}

    def resnet(self) -> None:
        table = self.table("ResNet-50 inference", "Batch norms are folded for both. ")
        for batch in self.options.batches:
            if self.options.selects(name := f"ResNet-50 n{batch}"):
                contenders = self._resnet_contenders(name, noise((batch, 3, 224, 224)))
                table.add(name, self.figures(contenders))

    def _resnet_contenders(self, name: str, x: np.ndarray) -> dict[str, Call]:
        network = sd.jit(ResNet50(sd.nn.conv, sd.nn.relu, sd.max_pool, lambda w: w))
        on_device, expected = self.ours(x), network(x)
        _check_relative(name, network(on_device), expected)
        found = {"strida": lambda: network(on_device)}
        for order in ("contiguous_format", "channels_last") if self.torch else ():
            found[f"PyTorch {order}"] = call = self._resnet_in_pytorch(x, order)
            _check_relative(f"{name} in PyTorch", call().cpu().numpy(), expected)
        return found

    def _resnet_in_pytorch(self, x: np.ndarray, order: str) -> Call:
        def adopt(array: np.ndarray) -> Any:
            tensor, memory_format = self.theirs(array), getattr(self.torch, order)
            return tensor.contiguous(memory_format=memory_format) if array.ndim == 4 else tensor

        functions, picture = self.torch.nn.functional, adopt(x)
        network = ResNet50(functions.conv2d, functions.relu_, functions.max_pool2d, adopt)
        return lambda: network(picture)


def run(options: Options, report: Report) -> None:
    race = Race(options, report)
    race.pooling()
    race.matmul()
    race.resnet()


def _load_torch(device: str) -> Any:
    peers.load("torch")
    torch = importlib.import_module("torch")
    if device != "cpu" and not torch.cuda.is_available():
        raise peers.MissingPeer("this PyTorch has no CUDA; install a CUDA build")
    torch.set_num_threads(sd.get_num_threads())
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch


def _warm(call: Call) -> Call:
    call()
    return call


def _check_relative(what: str, result: Any, expected: Any) -> None:
    expected = np.array(expected)
    check_close(what, np.array(result), expected, SUM_TOLERANCE * np.abs(expected).max())


def _copier(device: Any, nbytes: int) -> Call:
    """The driver's own copy."""
    source, destination = device.allocate(nbytes), device.allocate(nbytes)
    device.upload(source, 0, np.ones(nbytes, np.uint8))
    if device.name.startswith("cuda"):
        return lambda: destination.data.copy_from_device_async(source.data, nbytes)
    cl = importlib.import_module("pyopencl")
    return lambda: cl.enqueue_copy(device.queue, destination, source, byte_count=nbytes)


if __name__ == "__main__":  # One race, as a stage of `python -m benchmarks.gpu`.
    name, device, batch = sys.argv[1:]
    getattr(Race(Options([], [int(batch)], "", ["torch"], device), Report()), name)()
