"""Wherever a file is cut, it is refused, or else nothing of its content was lost."""

import functools
import re
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import tifffile
import zarr
from imagecodecs import numcodecs as image_codecs
from numpy.testing import assert_array_equal
from PIL import Image
from zarr import codecs

from strida.cli import feeds
from strida.core.files import FileError
from tests.support.faults import cut
from tests.support.images import read_image as read

STACK = np.random.default_rng(1).integers(1, 9, (5, 20, 24), np.uint8) * 25


def stack(x=STACK, **options):
    return functools.partial(tifffile.imwrite, data=x, **options)


def appended(name):
    for plane in STACK:
        tifffile.imwrite(name, plane, append=True, rowsperstrip=7)


def by_pillow(name):
    first, *others = map(Image.fromarray, STACK)
    first.save(name, save_all=True, append_images=others, compression="tiff_lzw")


def picture(mode, **options):
    return lambda name: Image.fromarray(STACK[0]).convert(mode).save(name, **options)


WRITERS = {
    "plain.tif": stack(),
    "big.tif": stack(bigtiff=True, byteorder=">", metadata=None),
    "imagej.tif": stack(imagej=True),
    "imagej with one directory.tif": stack(imagej=True, truncate=True),
    "ome.tif": stack(ome=True),
    "tiles.tif": stack(tile=(16, 16)),
    "deflate.tif": stack(compression="zlib", rowsperstrip=6),
    "jpeg.tif": stack(compression="jpeg", metadata=None),
    "planar.tif": stack(STACK[:3], photometric="rgb", planarconfig="separate", rowsperstrip=6),
    "inverted.tif": stack(STACK[0], photometric="miniswhite", rowsperstrip=6),
    "appended.tif": appended,
    "pillow.tif": by_pillow,
    "fax.tif": picture("1", compression="group4"),
    **{f"x.{kind}": picture("RGB") for kind in ("png", "jpg", "webp", "bmp", "gif", "ppm")},
    "x.npy": lambda name: np.save(name, STACK),
}


def assert_cuts_are_refused(file, load):
    content, whole, refusals = file.read_bytes(), load(), []
    lengths = [*range(0, len(content), len(content) // 16), len(content) - 1]
    for length in lengths:
        file.write_bytes(content[:length])
        try:
            assert_array_equal(load(), whole, f"cut to {length} bytes", strict=True)
        except FileError as error:
            refusals.append(str(error))
    assert len(refusals) >= len(lengths) - 2  # Some formats end with padding.
    assert not [text for text in refusals if not re.search("cut short|damaged|incomplete", text)]


@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_file(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    assert_cuts_are_refused(path, lambda: read(path))


def test_a_cut_archive_of_feeds(tmp_path):
    np.savez(path := tmp_path / "x.npz", a=STACK, b=STACK)
    assert_cuts_are_refused(path, lambda: np.stack(list(feeds.read_npz(path).values())))


def sharded(compressor, place):
    shards = {"shape": STACK.shape, "index_location": place}
    return {"compressors": compressor, "chunks": (5, 10, 12), "shards": shards}


ENCODINGS = {
    "raw": {"compressors": None},
    "blosc": {"compressors": codecs.BloscCodec()},
    "blosc that only copies": {"compressors": codecs.BloscCodec(clevel=0)},
    "gzip": {"compressors": codecs.GzipCodec()},
    "zstd": {"compressors": codecs.ZstdCodec()},
    "two codecs": {"compressors": [codecs.ZstdCodec(), codecs.BloscCodec()]},
    "raw shard": sharded(None, "start"),
    "blosc shard": sharded(codecs.BloscCodec(), "start"),
    "index last": sharded(codecs.BloscCodec(), "end"),
    "lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "jpeg": {"zarr_format": 2, "compressors": image_codecs.Jpeg(), "chunks": (1, 20, 24)},
    "filtered": {
        "zarr_format": 2,
        "compressors": numcodecs.Blosc(),
        "filters": [numcodecs.Delta("u1")],
    },
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_cut_chunk(encoding, tmp_path):
    image_codecs.register_codecs(verbose=False)
    array = zarr.create_array(tmp_path, data=STACK, **{"chunks": STACK.shape} | ENCODINGS[encoding])
    chunk = tmp_path / array.metadata.encode_chunk_key((0, 0, 0))
    assert_cuts_are_refused(chunk, lambda: read(tmp_path))


@pytest.mark.parametrize("metadata", [{}, {"imagej": True}, {"ome": True}])
def test_a_stack_whose_writer_stopped_between_pages(metadata, tmp_path):
    """It is a well-formed TIFF, and only its description tells of the other planes."""
    tifffile.imwrite(path := tmp_path / "x.tif", STACK, compression="zlib", **metadata)
    with tifffile.TiffFile(path) as file:
        link = file.pages[2].offset + 2 + 12 * len(file.pages[2].tags)
    with path.open("r+b") as file:
        file.seek(link)
        file.write(bytes(4))
    with pytest.raises(FileError, match="incomplete: it lists 5 planes"):
        read(path)


def test_the_command_names_the_damage_and_keeps_the_old_result(strida):
    Path("y.npy").write_bytes(b"an earlier result")
    WRITERS["imagej.tif"]("x.tif")
    for name in ("chunk.zarr", "metadata.zarr", "link.zarr"):
        zarr.create_array(name, data=STACK, chunks=(5, 10, 12), compressors=codecs.BloscCodec())
    for name in ("x.tif", "chunk.zarr/c/0/1/0", "metadata.zarr/zarr.json"):
        cut(name)
    Path("link.zarr/c/0/0/1").unlink()
    Path("link.zarr/c/0/0/1").symlink_to("absent")
    for name, cause in [
        ("x.tif", "it is cut short"),
        ("chunk.zarr", "its chunk c/0/1/0 is damaged or incomplete"),
        ("metadata.zarr", "metadata.zarr/zarr.json is damaged"),
        ("link.zarr", "its chunk c/0/0/1 is listed, but cannot be found"),
    ]:
        assert f"cannot read {name}: {cause}" in strida.fails(f"pool {name} --window 2,2 -o y.npy")


def test_a_stack_in_two_files_needs_both_whole(tmp_path):
    parts = [(f"{n}.ome.tif", f"urn:uuid:{n}") for n in range(2)]
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{name}">{uuid}</UUID></TiffData>'
        for z, (name, uuid) in enumerate(parts)
    )
    for plane, (name, uuid) in zip(STACK, parts, strict=False):
        description = (
            f'<?xml version="1.0"?><OME UUID="{uuid}"><Image><Pixels DimensionOrder="XYZCT" '
            f'Type="uint8" SizeX="24" SizeY="20" SizeZ="2" SizeC="1" SizeT="1">{planes}'
            "</Pixels></Image></OME>"
        )
        tifffile.imwrite(tmp_path / name, plane, description=description, metadata=None)
    assert_array_equal(read(first := tmp_path / "0.ome.tif"), STACK[:2])
    for fault in (cut, Path.unlink):
        fault(tmp_path / "1.ome.tif")
        with pytest.raises(FileError, match=r"cut short|incomplete"):
            read(first)
