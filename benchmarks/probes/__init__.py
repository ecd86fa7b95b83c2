"""Measurements that need a process of their own. Each prints its figures as one JSON object."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STATUS = Path("/proc/self/status")


def run(name: str, arguments: list, settings: dict[str, str] | None = None) -> dict[str, float]:
    command = [sys.executable, "-m", f"benchmarks.probes.{name}", *map(str, arguments)]
    environment = os.environ | (settings or {})
    done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def usable_cores() -> list[int]:
    """Empty on a system that cannot pin a process to cores."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
