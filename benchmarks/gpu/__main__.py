"""Test strida on a GPU, race PyTorch there, and write a report, all within eight minutes."""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import strida as sd

ROOT = Path(__file__).resolve().parents[2]
LIMIT_SECONDS, STOPPING_SECONDS = 465, 10
# A GPU has dozens of multiprocessors. A driver for a few CPU cores gets less work.
FEWEST_MULTIPROCESSORS, BATCH, SMALL_BATCH, SMALL_EFFORT = 8, 32, 1, 0.2
MOST_TEST_WORKERS = 8  # Each takes a context on the GPU.
TESTS = ["tests/backends/gpu", "--ignore=tests/backends/gpu/codegen"]  # Those only compile.
RACES = {"resnet": 40, "matmul": 20, "pooling": 180}  # With the seconds that are kept for each.


class Stage(NamedTuple):
    title: str
    arguments: list[str]  # Of Python.
    reserve: float  # The seconds that earlier stages must leave it.


class Outcome(NamedTuple):
    stage: Stage
    verdict: str
    seconds: float
    output: str


def stages_for(device: Any, batch: int) -> list[Stage]:
    workers = min(sd.get_num_threads(), MOST_TEST_WORKERS)
    options = f"-q -n {workers} -p no:cacheprovider --tb=short --device {device.name}"
    found = [Stage("tests", ["-m", "pytest", *options.split(), *TESTS], 0)]
    for race, reserve in RACES.items():
        found.append(
            Stage(race, ["-m", "benchmarks.gpu.races", race, device.name, str(batch)], reserve)
        )
    return found


def run_stage(stage: Stage, limit: float, environment: dict[str, str]) -> Outcome:
    """In a process of its own, so that a crash or a hang loses only the rest of this stage."""
    start, command = time.monotonic(), [sys.executable, "-u", *stage.arguments]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            status = process.wait(limit - STOPPING_SECONDS)
            verdict = "passed" if status == 0 else f"failed with status {status}"
        except subprocess.TimeoutExpired:
            stop(process)
            verdict = "stopped at the time limit"
        log.seek(0)
        return Outcome(stage, verdict, time.monotonic() - start, log.read().strip())


def stop(process: subprocess.Popen) -> None:
    """An interrupt comes first, so that pytest ends its workers and lists what has failed."""
    process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
    try:
        process.wait(STOPPING_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()


def report_of(device: Any, batch: int, outcomes: list[Outcome]) -> str:
    lines = [
        f"# strida {sd.__version__} on {device.name}\n",
        f"The device is {device.description}. The host has Python {platform.python_version()} on "
        f"{platform.system()}, and the races have a batch of {batch}.\n",
        "| Stage | Result | Seconds |\n|---|---|--:|",
        *(f"| {each.stage.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes),
    ]
    for stage, verdict, _, output in outcomes:
        is_table = stage.title in RACES and verdict == "passed"
        lines.append(f"\n{output}" if is_table else f"\n## {stage.title}\n\n````\n{output}\n````")
    return "\n".join(lines) + "\n"


def check(device: Any, path: Path, cache: str) -> bool:
    """The report is written after each stage. Returns whether they all passed."""
    deadline = time.monotonic() + LIMIT_SECONDS
    is_small = device.target.multiprocessors < FEWEST_MULTIPROCESSORS
    batch, effort = (SMALL_BATCH, SMALL_EFFORT) if is_small else (BATCH, 1)
    environment = os.environ | {"STRIDA_CACHE_DIR": cache, "STRIDA_TEST_EFFORT": str(effort)}
    stages, outcomes = stages_for(device, batch), []
    path.write_text(report_of(device, batch, outcomes), encoding="utf-8")
    for number, stage in enumerate(stages, 1):
        print(f"{stage.title}: ", end="", flush=True)
        limit = deadline - time.monotonic() - sum(later.reserve for later in stages[number:])
        outcomes.append(outcome := run_stage(stage, limit, environment))
        print(f"{outcome.verdict} after {outcome.seconds:.0f} s", flush=True)
        path.write_text(report_of(device, batch, outcomes), encoding="utf-8")
    print(f"The report is in {path}.")
    return all(outcome.verdict == "passed" for outcome in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("device", help="such as cuda:0 or opencl:0")
    parser.add_argument("--report", type=Path, default=Path("out/gpu-report.md"), metavar="FILE")
    arguments = parser.parse_args()
    try:
        if (device := sd.device(arguments.device)).is_host:
            parser.error("the device must be a GPU, such as cuda:0 or opencl:0")
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            sys.exit(0 if check(device, arguments.report, cache) else 1)
    except (sd.StridaError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
