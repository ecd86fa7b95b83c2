"""OME-TIFF, ImageJ and Micro-Manager stacks."""

import json
import os
import struct
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import strida as sd
from tests.support.images import WINDOWS, levels_in, ome_of

X = np.random.default_rng(0).integers(0, 4000, (2, 3, 2, 13, 17), np.uint16)  # T, Z, C, Y and X.
NAMES = ['a<b> & "é"', "</OME>&amp;\\ 高"]
SIZES = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 500, "PhysicalSizeYUnit": "nm", "PhysicalSizeZ": 2}


def ome_metadata(planes=12, x=100):
    place = {"PositionX": [x] * planes, "PositionY": [-7] * planes}
    channels = {"Name": NAMES, "Color": [-16776961, 16711935], "EmissionWavelength": [461, 509]}
    return {"axes": "TZCYX", "TimeIncrement": 5, "Channel": channels, "Plane": place} | SIZES


def pixels_in(path):
    with tifffile.TiffFile(path) as file:
        return ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels")


def centres(command):
    """The spacing and the origin along y and x."""
    (down, top), (across, left) = WINDOWS[command]
    return [500 * down, 0.25 * across], [-7000 + 500 * top, 100 + 0.25 * left]


@pytest.mark.parametrize("command", WINDOWS)
def test_an_ome_tiff_stays_calibrated(strida, command):
    tifffile.imwrite("x.ome.tif", X, metadata=ome_metadata())
    flags = "--layout NNCYX" if "pool" in command else ""
    for output in ("y.tif", "y.ome.zarr"):
        strida.succeeds(f"{command} x.ome.tif {flags} -o {output}")
    (pixels,), (spacing, origin) = pixels_in("y.tif"), centres(command)
    assert_allclose([float(pixels.get(f"PhysicalSize{n}")) for n in "ZYX"], [2, *spacing])
    assert_allclose([float(pixels.find("{*}Plane").get(f"Position{n}")) for n in "YX"], origin)
    assert (pixels.get("PhysicalSizeYUnit"), pixels.get("TimeIncrement")) == ("nm", "5.0")
    ((data, scale, shift),) = levels_in("y.ome.zarr")
    assert_allclose([scale, shift], [[5, 1, 2, *spacing], [0, 0, 0, *origin]])
    assert_array_equal(data, tifffile.imread("y.tif").swapaxes(1, 2))


def test_names_stay_text(strida):
    tifffile.imwrite("x.ome.tif", X, metadata=ome_metadata() | {"Name": NAMES[1]})
    strida.succeeds("downsample x.ome.tif -o y.ome.zarr")
    strida.succeeds("downsample y.ome.zarr -o y.ome.tif")
    ome = ome_of("y.ome.zarr")
    assert ome["multiscales"][0]["name"] == NAMES[1]
    shown = [(each["label"], each["color"]) for each in ome["omero"]["channels"]]
    assert shown == [(NAMES[0], "FF0000"), (NAMES[1], "00FF00")]
    channels = pixels_in("y.ome.tif")[0].findall("{*}Channel")
    assert [each.get("Name") for each in channels] == NAMES
    assert [each.get("Color") for each in channels] == ["-16776961", "16711935"]


@pytest.mark.parametrize("unit", ["um", "\\u00B5m", "micron"])
def test_an_imagej_stack_stays_one(strida, unit):
    tables = [np.tile(np.arange(256, dtype="u1"), (3, 1))] * 2
    metadata = {"axes": "TZCYX", "spacing": 2, "unit": unit, "finterval": 5, "xorigin": 8}
    metadata |= {"Labels": NAMES * 6, "LUTs": tables, "Info": "é", "mode": "composite"}
    tifffile.imwrite("x.tif", X, imagej=True, resolution=(4, 2), metadata=metadata)
    strida.succeeds("downsample x.tif -o y.tif --factors z=3,y=2,x=4")
    with tifffile.TiffFile("y.tif") as file:
        kept = file.imagej_metadata
        assert_array_equal(file.asarray(), sd.downsample(X, (1, 3, 1, 2, 4))[:, 0])
        assert file.pages.first.resolution == (1, 1)
    assert (kept["spacing"], kept["finterval"], kept["unit"]) == (6, 5, "micron")
    assert (kept["xorigin"], kept["yorigin"]) == ((8 - 1.5) / 4, -0.25)
    assert (kept["Labels"], kept["Info"], kept["mode"]) == (NAMES * 2, "é", "composite")
    strida.succeeds("pyramid x.tif -o y.ome.zarr --levels 1")
    assert levels_in("y.ome.zarr")[1][1:] == ([5, 1, 4, 1, 0.5], [0, 0, 1, 0.25, -1.875])
    assert ome_of("y.ome.zarr")["multiscales"][0]["axes"][-1]["unit"] == "micrometer"


def test_imagejs_display_table_does_not_turn_intensities_into_labels(strida):
    ramp = np.uint16([[0], [257], [0]]) * np.arange(256, dtype="u2")
    tifffile.imwrite("x.tif", np.uint8([[0, 0], [0, 40]]), imagej=True, colormap=ramp)
    strida.succeeds("downsample x.tif -o y.tif")
    with tifffile.TiffFile("y.tif") as file:
        assert file.asarray().tolist() == [[10]]
        assert_array_equal(file.pages.first.colormap, ramp)


def write_positions():
    with tifffile.TiffWriter("x.ome.tif") as file:
        for n in range(2):
            file.write(X + n, metadata=ome_metadata(x=100 + 50 * n) | {"Name": f"Pos{n}"})


def test_each_position_keeps_its_place(strida):
    write_positions()
    strida.succeeds("pyramid x.ome.tif -o y.ome.zarr --levels 1")
    strida.succeeds("pool x.ome.tif --op avg --window 2 --ceil-mode -o y.ome.tif")
    for n, pixels in enumerate(pixels_in("y.ome.tif")):
        half = sd.downsample(X + n, (1, 2, 1, 2, 2))
        data, _, shift = levels_in(f"y.ome.zarr/{n}")[1]
        assert_array_equal(data.swapaxes(1, 2), half)
        assert_array_equal(tifffile.imread("y.ome.tif", series=n), half)
        assert shift[-1] == float(pixels.find("{*}Plane").get("PositionX")) == 100.125 + 50 * n
    assert "stage positions" in strida.succeeds_or_notes("downsample x.ome.tif -o y.npy")
    strida.succeeds_or_notes("downsample x.ome.tif/1 -o y.npy --factors 1")
    assert_array_equal(np.load("y.npy"), X + 1)


def write_micro_manager(name, position, planes):
    """One file of a stack of two positions. Each plane lies 162 bytes after its directory."""
    summary = {"MicroManagerVersion": "2", "Prefix": "run", "Frames": len(planes), "Positions": 2}
    text = json.dumps(summary | {"PixelSize_um": 0.5, "Interval_ms": 40, "ChNames": ["GFP"]})
    text = text.encode().ljust(256)
    height, width = planes[0].shape
    starts = [40 + len(text) + n * (162 + planes[0].nbytes + 16) for n in range(len(planes) + 1)]
    content = struct.pack(
        "<2sHI8I", b"II", 42, starts[0], 54773648, starts[-1], 0, 0, 0, 0, 2355492, 256
    )
    content += text
    for n, plane in enumerate(planes):
        data, last = starts[n] + 162, starts[n] + 162 + plane.nbytes
        tags = {256: width, 257: height, 258: 16, 259: 1, 262: 1, 273: data, 277: 1, 278: height}
        entries = [
            struct.pack("<HHII", code, 4, 1, x) for code, x in (tags | {279: plane.nbytes}).items()
        ]
        entries.append(struct.pack("<HHII", 51123, 2, 16, last))
        link = struct.pack("<I", starts[n + 1] * (n + 1 < len(planes)))
        content += (struct.pack("<H", len(entries)) + b"".join(entries) + link).ljust(162, b"\0")
        content += plane.tobytes() + b'{"Camera": "a"}\0'
    index = [(0, 0, n, position, start) for n, start in enumerate(starts[:-1])]
    content += struct.pack("<II", 3453623, len(index)) + np.uint32(index).tobytes() + bytes(200)
    Path(name).write_bytes(content)


def test_a_micro_manager_stack_with_a_file_for_each_position(strida):
    os.mkdir("run")
    for n in range(2):
        write_micro_manager(f"run/run_MMStack_Pos{n}.ome.tif", n, X[n, :, 0])
    strida.succeeds("downsample run -o y.ome.zarr")
    for n in range(2):
        ((data, scale, _),) = levels_in(f"y.ome.zarr/{n}")
        assert_array_equal(data, sd.downsample(X[n, :, 0], (1, 2, 2)))
        assert scale == [40, 1, 1]
    os.unlink("run/run_MMStack_Pos1.ome.tif")
    assert "positions are missing" in strida.fails(
        "downsample run/run_MMStack_Pos0.ome.tif -o y.ome.zarr"
    )


def write_parts(has_companion):
    parts = [(f"{n}.ome.tif", f"urn:uuid:{n}") for n in range(3)]
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{name}">{uuid}</UUID></TiffData>'
        for z, (name, uuid) in enumerate(parts)
    )
    image = (
        '<Image><Pixels DimensionOrder="XYZCT" Type="uint16" SizeX="17" SizeY="13" SizeZ="3" '
        f'SizeC="1" SizeT="1" PhysicalSizeZ="3">{planes}</Pixels></Image>'
    )
    Path("all.companion.ome").write_text(f"<OME>{image}</OME>")
    link = f'<BinaryOnly MetadataFile="{"all.companion.ome" if has_companion else "0.ome.tif"}"/>'
    for z, (name, uuid) in enumerate(parts):
        body = link if z or has_companion else image
        text = f'<?xml version="1.0"?><OME UUID="{uuid}">{body}</OME>'
        tifffile.imwrite(name, X[0, z, 0], description=text, metadata=None, compression="zlib")


@pytest.mark.parametrize(
    ("has_companion", "name"),
    [(False, "1.ome.tif"), (True, "1.ome.tif"), (True, "all.companion.ome")],
)
def test_any_part_opens_the_series_and_a_missing_one_is_named(strida, has_companion, name):
    write_parts(has_companion)
    strida.succeeds(f"pyramid {name} -o y.ome.zarr")
    ((data, scale, _),) = levels_in("y.ome.zarr")
    assert_array_equal(data, X[0, :, 0])
    assert scale == [3, 1, 1]
    os.truncate("2.ome.tif", 300)
    assert "2.ome.tif: it is cut short" in strida.fails(f"pyramid {name} -o y.ome.zarr")
    os.unlink("2.ome.tif")
    assert "its part 2.ome.tif is missing" in strida.fails(f"pyramid {name} -o y.ome.zarr")
