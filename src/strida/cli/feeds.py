"""A model's inputs, from files or made up."""

import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import strida as sd
from strida.cli import values
from strida.core import dtypes
from strida.core.dtypes import Array, DType
from strida.core.files import FileError, decoding, file_errors
from strida.core.pool_config import as_shape
from strida.volumes import resampling, views
from strida.volumes.formats import inputs, outputs

CHANNEL_COUNTS = (1, 3)


class Port(NamedTuple):
    """An input. An extent that is not a number is open, as all are if the shape is None."""

    dtype: DType
    shape: Sequence[int | str | None] | None


class Normalisation(NamedTuple):
    mean: Sequence[float]
    std: Sequence[float]


def read(
    arguments: Sequence[str], ports: Mapping[str, Port], how: Normalisation
) -> dict[str, Array]:
    """Each argument is NAME=FILE, an .npz file of named arrays, or a file for the next input."""
    feeds: dict[str, Array] = {}
    named_first = sorted((_split(text, ports) for text in arguments), key=lambda pair: not pair[0])
    for name, path in named_first:
        if path.suffix.lower() == ".npz" and not name:
            found = read_npz(path)
        else:
            name = name or next((each for each in ports if each not in feeds), "")
            if not name:
                raise FileError(f"no input is left for {path}; the inputs are {list(ports)}")
            found = {name: _read_one(path, name, ports[name], how)}
        if twice := found.keys() & feeds.keys():
            raise FileError(f"the inputs {sorted(twice)} are given twice")
        feeds |= found
    return feeds


def _split(text: str, ports: Mapping[str, Port]) -> tuple[str, Path]:
    name = next((name for name in ports if text.startswith(f"{name}=")), "")
    if not name and "=" in text and not Path(text).exists():
        raise FileError(f"{text} is no file, and names none of the inputs {list(ports)}")
    return name, Path(text[len(name) + 1 :] if name else text)


def _read_one(path: Path, name: str, port: Port, how: Normalisation) -> Array:
    if path.suffix.lower() == ".npz":
        raise FileError(f"the arrays in {path} have their own names, so leave out {name}=")
    with inputs.reading(path, Path(tempfile.gettempdir())) as store:
        is_picture = store.is_picture and set(store.description.roles) <= set("YXS")
        if is_picture:
            store = views.rearranged(store, store.description.order_by("YXS"))
        store = resampling.prepared(store, "avg" if is_picture else "mode", outputs.NPY)
        array = store.read(store.whole)
        store.check_unchanged()
    if not is_picture:
        return array
    with file_errors(f"feed input {name!r} with", path):
        return _from_picture(array, port, how)


def read_npz(path: Path) -> dict[str, Array]:
    arrays = {}
    with file_errors("read", path), decoding(), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member)
                if member.read(1):  # Its checksum is compared only at its end.
                    raise ValueError(f"{name} is longer than its header says")
    return arrays


def _from_picture(pixels: Array, port: Port, how: Normalisation) -> Array:
    shape = list(port.shape or ())
    is_first, is_last = (len(shape) in (3, 4) and shape[n] in CHANNEL_COUNTS for n in (-3, -1))
    if len(shape) not in (3, 4) or is_first == is_last:
        raise FileError(f"its shape {shape} does not say where the colours go; use .npy")
    channels, *sizes = shape[-3:] if is_first else (shape[-1], *shape[-3:-1])
    wanted = [n if isinstance(n, int) else own for n, own in zip(sizes, pixels.shape, strict=False)]
    x = _colours(pixels, channels == 1)
    x = np.asarray(sd.nn.resize(x, wanted, mode="linear", antialias=True, layout="HWC"))
    if 0 in how.std:
        raise FileError("--std must not be zero")
    if port.dtype == np.uint8:
        x = np.rint(x * 255)
    elif dtypes.is_float(port.dtype) and all(len(each) in (1, channels) for each in how):
        x = (x - np.array(how.mean)) / np.array(how.std)
    elif dtypes.is_float(port.dtype):
        raise FileError(f"--mean and --std need one number, or one for each of {channels} colours")
    else:
        raise FileError(f"it is {port.dtype}, and a picture gives uint8 or floats")
    x = np.moveaxis(x, -1, 0) if is_first else x
    return np.ascontiguousarray(x[None] if len(shape) == 4 else x, port.dtype)


def _colours(pixels: Array, wants_grey: bool) -> Array:
    """From 0 to 1, as on a white page."""
    if pixels.dtype.kind != "u":
        raise FileError(f"pixels of type {pixels.dtype} have no known range; use .npy")
    x = np.atleast_3d(pixels).astype(np.float32) / np.iinfo(pixels.dtype).max
    if x.shape[2] in (2, 4):
        x = 1 - (1 - x[..., :-1]) * x[..., -1:]
    x = np.broadcast_to(x, (*x.shape[:2], 3))
    return x @ np.array([[0.299], [0.587], [0.114]], np.float32) if wants_grey else x


def shapes_in(arguments: Sequence[str], names: list[str]) -> dict[str, tuple[int, ...]]:
    """A shape without a name is for every input."""
    shapes = {}
    for name, _, text in sorted(argument.rpartition("=") for argument in arguments):
        if name and name not in names:
            raise sd.ArgumentError(f"--shape: there is no input {name!r}. The inputs are {names}")
        shapes.update(dict.fromkeys([name] if name else names, as_shape(values.sizes(text))))
    return shapes


def declared_shape(name: str, port: Port, advice: str) -> tuple[int, ...]:
    """An open batch is one sample."""
    declared = [None, None] if port.shape is None else port.shape
    if not all(isinstance(size, int) for size in declared[1:]):
        raise FileError(
            f"input {name!r} has the open shape {port.shape}; {advice} --shape {name}=N,N"
        )
    return tuple(size if isinstance(size, int) else 1 for size in declared)


def made_up(name: str, port: Port, shape: Sequence[int] | None) -> Array:
    """Random floats, or ones, which suit masks and most indices."""
    if shape is None:
        shape = declared_shape(name, port, "give a file or")
    if dtypes.is_float(port.dtype):
        return np.random.default_rng(0).standard_normal(tuple(shape), np.float32).astype(port.dtype)
    return np.ones(shape, port.dtype)
