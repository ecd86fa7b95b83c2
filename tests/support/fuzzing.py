"""Feeds damaged files to the program loader and the ONNX importer, and runs what they accept.

Usage: python -m tests.support.fuzzing {programs,onnx} [--seconds S] [--first N] [--count N]

Each case comes from its number alone. A child process takes them under a cap on memory and time,
and anything but a result or a StridaError is a fault.
"""

import argparse
import contextlib
import copy
import faulthandler
import hashlib
import itertools
import json
import math
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np

import strida as sd
from strida.compiler import file
from strida.core import dtypes
from strida.tensor.dispatch import emit
from tests.support import generic, onnx_cases
from tests.support.operators import CASES
from tests.support.random_graphs import random_graph

SECONDS_PER_CASE, SPARE_MEMORY, MOST_FED_ELEMENTS = 20, 2**30, 10**5
NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    -2,
    7,
    64,
    65,
    255,
    2**31 - 1,
    2**31,
    -(2**31),
    2**40,
    2**63 - 1,
    -(2**63),
]
ODDITIES = [
    None,
    True,
    "",
    "x",
    "float32",
    "bool",
    0.5,
    2**70,
    [],
    [[]],
    {},
    {"float": "nan"},
    [1] * 70,
]


def damaged_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        start, length = rng.randrange(len(content) or 1), rng.choice([1, 1, 1, 4, 30])
        repeated = content[start : start + length] * 2
        content[start : start + length] = rng.choice([rng.randbytes(length)] * 3 + [b"", repeated])
    return bytes(content)


# Saved programs


def _functions():
    for case in (case for case in CASES if case.inputs):
        yield lambda *xs, case=case: emit(case.name, xs, case.attributes), case.inputs
    for seed in range(20):
        yield random_graph(random.Random(seed), "float32")
    x = np.ones((2, 3, 6, 5), "f4")
    for pool in (sd.max_pool, sd.avg_pool, sd.lp_pool, sd.median_pool) * 8:
        yield sd.value_and_grad(lambda x, pool=pool: sd.sum(pool(x, 3, stride=2, padding=1))), [x]
        yield (
            lambda x: sd.max_unpool(*sd.adaptive_max_pool(x, 2, return_indices=True), x.shape),
            [x],
        )
        yield lambda x: sd.cond(sd.sum(x) > 0, sd.tanh, sd.exp, x), [x]
        yield lambda x: sd.while_loop(lambda y: sd.sum(y) < 999, lambda y: y * 2, x), [x]


def saved_programs(folder):
    found = []
    for f, inputs in _functions():
        graph = sd.Graph()
        with contextlib.suppress(sd.TracingError):  # Its shape depends on the data.
            results = f(*(graph.input(str(n), x.shape, x.dtype) for n, x in enumerate(inputs)))
            for n, y in enumerate(results if isinstance(results, tuple | list) else [results]):
                graph.output(f"y{n}", y)
            saved = file.Saved(
                graph._function(), *map(list, (graph._inputs, graph._outputs)), True, True
            )
            file.write(folder / "seed", saved)
            found.append((folder / "seed").read_bytes())
    for case in generic.CASES.values():
        case.graph().compile().save(folder / "seed")
        found.append((folder / "seed").read_bytes())
    return found


def _places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


def _damage_json(rng, fields):
    places = list(_places(fields))
    (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
    choices = [rng.choice(ODDITIES), other[other_key]]
    if type(holder[key]) is int:
        choices += [rng.choice(NUMBERS), holder[key] + rng.choice([-1, 1])] * 3
    elif holder[key] in sd.ops.names():
        choices += [rng.choice(sd.ops.names())] * 6
    elif holder[key] in dtypes.ALL:
        choices += [rng.choice(dtypes.ALL)] * 6
    elif isinstance(holder[key], list):
        choices += [holder[key][:-1], holder[key][::-1], holder[key] * 2]
    holder[key] = copy.deepcopy(rng.choice(choices))


def try_program(rng, content, folder):
    """The checksum is mended, or nothing would get past it."""
    described, rest = file.HEADER.unpack_from(content)[2], content[file.HEADER.size :]
    description, blobs = rest[:described], rest[described:]
    if rng.random() < 0.15:
        description, blobs = damaged_bytes(rng, description), damaged_bytes(rng, blobs)
    else:
        fields = json.loads(description)
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            _damage_json(rng, fields)
        description = json.dumps(fields).encode()
        description += b" " * (-len(description) % file.ALIGNMENT)
    body = description + blobs
    sizes = len(description), file.HEADER.size + len(body)
    content = (
        file.HEADER.pack(file.MAGIC, file.VERSION, *sizes, hashlib.sha256(body).digest()) + body
    )
    (folder / "case").write_bytes(damaged_bytes(rng, content) if rng.random() < 0.03 else content)
    program = sd.load(folder / "case")
    shapes = {
        name: [5 if type(n) is str else n for n in x.shape] for name, x in program.inputs.items()
    }
    if all(math.prod(shape) <= MOST_FED_ELEMENTS for shape in shapes.values()):
        yield "run"
        program.run({name: np.ones(shapes[name], x.dtype) for name, x in program.inputs.items()})


# ONNX models


def onnx_models(folder):
    cases = onnx_cases.node_cases().values()
    return [case for case in cases if case.model.ByteSize() < 20_000]


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        for child in (value if field.is_repeated else [value]) if field.message_type else ():
            yield from _fields(child)


def _damage_proto(rng, model):
    places = list(_fields(model))
    inner = [
        place
        for place in places
        if type(place[0]).__name__ in ("NodeProto", "AttributeProto", "TensorProto")
    ]
    message, field = rng.choice(inner if inner and rng.random() < 0.7 else places or [(None, None)])
    if field is None:
        return
    value = getattr(message, field.name)
    if rng.random() < 0.1 or (field.message_type and not field.is_repeated):
        message.ClearField(field.name)
    elif field.is_repeated and (field.message_type or rng.random() < 0.3):
        n = rng.randrange(len(value))
        value.append(value[n]) if rng.random() < 0.5 else value.__delitem__(n)
    else:
        old = value[n := rng.randrange(len(value))] if field.is_repeated else value
        with contextlib.suppress(ValueError, TypeError):  # The field cannot hold it.
            new = _other_value(rng, old, field, places)
            value.__setitem__(n, new) if field.is_repeated else setattr(message, field.name, new)


def _other_value(rng, old, field, places):
    if field.name == "op_type":
        return rng.choice(sorted(sd.onnx.operators.TABLE))
    if isinstance(old, str):
        names = [getattr(m, f.name) for m, f in places if f.name == "name"]
        return rng.choice(["", "\x1b[2J", *names])
    if isinstance(old, bytes):
        return damaged_bytes(rng, old)
    if isinstance(old, float):
        return rng.choice([0.0, -1.0, 1e30, math.inf, math.nan])
    return rng.choice([*NUMBERS, *range(20), old + 1, old - 1])


def try_model(rng, case, folder):
    model = copy.deepcopy(case.model)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        _damage_proto(rng, model)
    content = model.SerializeToString()
    loaded = sd.onnx.load(damaged_bytes(rng, content) if rng.random() < 0.15 else content)
    yield "run"
    feeds = map(onnx_cases.plain, case.data_sets[0][0])
    loaded.apply({}, dict(zip([x.name for x in loaded.inputs], feeds, strict=False)))


TARGETS = {"programs": (saved_programs, try_program), "onnx": (onnx_models, try_model)}


def _work(target, seeds, numbers, deadline, state, folder):
    """`state` has the case in hand, and the counts of cases, of runs and of faults."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_MEMORY,) * 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    warnings.simplefilter("ignore")
    for number in itertools.takewhile(lambda _: time.monotonic() < deadline, numbers):
        state[0], state[1], rng = number, state[1] + 1, random.Random(number)
        signal.alarm(SECONDS_PER_CASE)
        try:
            for _ in TARGETS[target][1](rng, rng.choice(seeds), folder):
                state[2] += 1
        except sd.StridaError:
            pass
        except Exception:
            state[3] += 1
            print(f"case {number}: {traceback.format_exc(limit=-4)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=10**9)
    options, processes = parser.parse_args(), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"STRIDA_MAX_TURNS": "1000", "STRIDA_CACHE_DIR": f"{folder}/kernels"}
        seeds, stop = TARGETS[options.target][0](Path(folder)), options.first + options.count
        state = processes.RawArray("q", [options.first - 1, 0, 0, 0])
        deadline = time.monotonic() + options.seconds
        while state[0] + 1 < stop and time.monotonic() < deadline:
            arguments = (
                options.target,
                seeds,
                range(state[0] + 1, stop),
                deadline,
                state,
                Path(folder),
            )
            (child := processes.Process(target=_work, args=arguments)).start()
            child.join()
            if child.exitcode:
                state[3] += 1
                print(f"case {state[0]}: ended with status {child.exitcode}\n", flush=True)
    print(f"{state[1]} cases, {state[2]} accepted and run, {state[3]} faults")
    sys.exit(bool(state[3]))


if __name__ == "__main__":
    main()
