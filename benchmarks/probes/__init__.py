"""Measurements that need a process of their own. Each prints its figures as one JSON object."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STATUS = Path("/proc/self/status")


def run(name: str, arguments: list, settings: dict | None = None) -> dict[str, float]:
    """A setting of None is taken out of the environment."""
    command = [sys.executable, "-m", f"benchmarks.probes.{name}", *map(str, arguments)]
    environment = {k: v for k, v in (os.environ | (settings or {})).items() if v is not None}
    done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def usable_cores() -> list[int]:
    """Empty on a system that cannot pin a process to cores."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def memory_bytes(field: str) -> int:
    """Unlike `getrusage`, these figures do not start from the parent process's peak."""
    fields = dict(line.split(":", 1) for line in STATUS.read_text().splitlines())
    return int(fields[field].split()[0]) * 1024
