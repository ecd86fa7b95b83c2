"""Faults that strike files at an exact step of a run."""

import itertools
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from strida.volumes import streaming


def before_call(monkeypatch, owner, name, number, fault):
    """Run `fault` just before that call of a function, counted from 1. Tasks run in order."""
    original, calls = getattr(owner, name), itertools.count(1)

    def interrupted(*arguments, **options):
        if next(calls) == number:
            fault()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, interrupted)
    monkeypatch.setattr(streaming, "ThreadPoolExecutor", lambda _: ThreadPoolExecutor(1))


def backdate():
    """Age every file here, so that a write shows even within one tick of the clock."""
    for path in Path().rglob("*"):
        os.utime(path, (0, 0))


def cut(path):
    os.truncate(path, os.path.getsize(path) * 2 // 3)


@contextmanager
def room_for(nbytes):
    """The system then treats writes past this size as a full disk does: short, and then refused."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
