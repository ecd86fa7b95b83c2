"""Creates the Zarr array of a result, or of a pyramid's level."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from strida.core.rounding import ceil_div
from strida.core.spec import Shape, Spec
from strida.volumes.description import UNKNOWN, Description, Fact
from strida.volumes.formats import attributes
from strida.volumes.formats.draft import Draft
from strida.volumes.formats.zarr import codecs
from strida.volumes.formats.zarr.arrays import DOCUMENT, NAMES_KEY, ZarrArray, read_json
from strida.volumes.formats.zarr.framing import SHARDING
from strida.volumes.stores import from_extra

CHUNK_ELEMENTS, DEEPEST_CHUNK, SHORTEST_SIDE = 2**20, 64, 128
# Of the smallest box that is made of whole chunks of both the input and the result.
MOST_COMMON_BYTES = 32 * 2**20


def create_zarr(path: Path, spec: Spec, description: Description) -> Draft:
    array = create_array(path, spec, description, description.private.get("zarr", {}))
    kept = {Fact.NODATA, Fact.ATTRIBUTES}
    if len(set(description.scalings)) == 1:
        kept.add(Fact.SCALING)
    if description.attributes.keys() & attributes.SPACINGS:
        kept |= {Fact.SPACING, Fact.ORIGIN}
    return Draft(path, array, description, kept)


def create_array(
    path: Path, spec: Spec, description: Description, storage: Mapping[str, Any]
) -> ZarrArray:
    """`storage` has options of zarr's, such as the chunks and the codecs of a Zarr input."""
    options, stored = dict(storage), attributes.to_store(description, spec.dtype)
    if options.pop("dtype", None) != spec.dtype:
        options.pop("fill_value", None)
    if description.nodata is not None:
        options["fill_value"] = description.nodata
    names = _names_of(description)
    if options.setdefault("zarr_format", 3) == 2:
        stored[NAMES_KEY] = names
    else:
        options["dimension_names"] = names
    options.setdefault("compressors", codecs.default_compressor(options["zarr_format"]))
    if "chunks" not in options:
        options["chunks"] = chunks_for(spec, description, (1,) * len(spec.shape))
    zarr = from_extra("zarr")
    store = zarr.storage.LocalStore(path)
    zarr.create_array(store, shape=spec.shape, dtype=spec.dtype, attributes=stored, **options)
    array = ZarrArray(path, is_draft=True)
    array.description = description
    return array


def _names_of(description: Description) -> list[str]:
    """Each is different, as readers require."""
    names: list[str] = []
    for n, axis in enumerate(description.axes):
        is_usable = axis.label not in (*names, UNKNOWN)
        names.append(axis.label if is_usable else f"dim_{n}")
    return names


def chunks_for(spec: Spec, description: Description, grain: Shape) -> Shape:
    """About a million elements, and less deep where the input's `grain` is wide.

    Whole chunks are written at once, so a deep one over whole planes would take much memory.
    """
    plane = [n for n, role in enumerate(description.roles) if role in "YX"]
    side, depth = SHORTEST_SIDE, DEEPEST_CHUNK

    def chunks(depth: int, side: int) -> Shape:
        wanted = {"Z": depth} | dict.fromkeys("YX", side if len(plane) == 2 else side**2)
        sizes = zip(description.roles, spec.shape, grain, strict=True)
        return tuple(max(min(_fitted(wanted.get(x, 1), g), size), 1) for x, size, g in sizes)

    def common_bytes(shape: Shape) -> int:
        sides = zip(shape, grain, spec.shape, strict=True)
        return math.prod(min(ceil_div(g, c) * c, n) for c, g, n in sides) * spec.dtype.itemsize

    while depth > 1 and common_bytes(chunks(depth, side)) > MOST_COMMON_BYTES:
        depth //= 2
    most = max(MOST_COMMON_BYTES, common_bytes(chunks(depth, side)))
    while (wider := chunks(depth, 2 * side)) != chunks(depth, side):
        if math.prod(wider) > CHUNK_ELEMENTS or common_bytes(wider) > most:
            break
        side *= 2
    return chunks(depth, side)


def _fitted(size: int, grain: int) -> int:
    """A size near this one that is a multiple of the grain, unless the grain is far larger."""
    return grain * max(size // grain, 1) if size > 1 and grain < 2 * size else size


def create_level(
    path: Path, source: ZarrArray, shape: Shape, description: Description
) -> ZarrArray:
    """An array that differs from `source` in its shape and attributes, and is never lossy.

    Metadata that an earlier call wrote is left untouched, and so are the chunks.
    """
    path.mkdir(parents=True, exist_ok=True)
    own = dict(description.attributes)
    if (source.path / DOCUMENT).is_file():
        documents = {DOCUMENT: read_json(source.path / DOCUMENT) | {"attributes": own}}
    else:
        documents = {".zarray": read_json(source.path / ".zarray")}
        own |= {NAMES_KEY: source.names} if source.names else {}
        documents |= {".zattrs": own} if own else {}
    metadata = next(iter(documents.values()))
    metadata["shape"] = shape
    if not codecs.is_lossless(metadata, source.dtype):
        _make_lossless(metadata)
    for name, document in documents.items():
        content = json.dumps(document, indent=2).encode()
        if not (path / name).exists() or (path / name).read_bytes() != content:
            (path / name).write_bytes(content)
    array = ZarrArray(path, is_draft=True)
    array.description = description
    return array


def _make_lossless(metadata: dict[str, Any]) -> None:
    if metadata["zarr_format"] == 2:
        metadata |= {"filters": None, "compressor": {"id": "zstd", "level": 1}}
        return
    plain = [
        {"name": "bytes", "configuration": {"endian": "little"}},
        {"name": "zstd", "configuration": {"level": 1, "checksum": False}},
    ]
    shard = next((x for x in metadata["codecs"] if x["name"] == SHARDING), None)
    if shard is not None:
        shard["configuration"]["codecs"] = plain
    metadata["codecs"] = plain if shard is None else [shard]
