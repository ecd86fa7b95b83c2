"""The commands, from file to file: pyramids, Zarr arrays and GeoTIFFs, and their memory."""

import contextlib
import functools
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import strida as sd
from benchmarks import probes
from benchmarks.checks import check_close
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds, with_threads
from benchmarks.timing import best_times
from benchmarks.volumes import FACTORS, LARGE, NOTE, figures, rounding, volume
from strida.cli.main import main

STORED, STACK, RASTER = (512, 512, 512), (512, 1024, 1024), (8192, 8192)
WHOLE = "Whole commands, with their start. " + NOTE


def command(threads: int, *words: object) -> dict[str, float]:
    return probes.run("command", list(words), {"STRIDA_NUM_THREADS": str(threads)})


def tiled(kind: str, shape: tuple[int, ...]) -> np.ndarray:
    part = volume(kind, LARGE)
    return np.tile(part, -(-np.array(shape) // part.shape))[tuple(map(slice, shape))]


def write_ome_tiff(path: Path, x: np.ndarray, compression: str | None = None) -> None:
    import tifffile

    metadata = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2}
    tifffile.imwrite(path, x, ome=True, bigtiff=True, compression=compression, metadata=metadata)


def pyramid(threads: int, compression: str | None) -> dict[str, float]:
    import zarr

    def run(name: str) -> None:
        shutil.rmtree(output := Path(folder, f"{name}.ome.zarr"), ignore_errors=True)
        if name == "strida":
            command(threads, "pyramid", source, "-o", output, "--levels", 3)
        else:
            probes.run("pyramid", [name, source, output], {"DASK_NUM_WORKERS": str(threads)})

    with TemporaryDirectory() as folder:
        write_ome_tiff(source := Path(folder, "x.ome.tif"), tiled("uint16", STACK), compression)
        names = ("strida", "ome-zarr-py", "ngff-zarr")
        seconds = best_times({name: functools.partial(run, name) for name in names})
        halves, sizes = [], {}
        for name in names:
            group = zarr.open_group(root := Path(folder, f"{name}.ome.zarr"), mode="r")
            halves.append(group[group.attrs["ome"]["multiscales"][0]["datasets"][1]["path"]][...])
            sizes[f"{name} MiB"] = sum(x.stat().st_size for x in root.rglob("*")) / 2**20
            check_close(name, halves[0], halves[-1], 1)
    best = min(seconds[name] for name in names[1:])
    return milliseconds(seconds) | sizes | {"speed-up": best / seconds["strida"]}


def between_files(
    threads: int, kind: str, chunk: int, shard: int | None, codec: str
) -> dict[str, float]:
    import tensorstore
    import zarr

    x = volume(kind, STORED)
    codecs = {
        "zstd": zarr.codecs.ZstdCodec(level=1),
        "blosc": zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle"),
    }
    context = {"data_copy_concurrency": {"limit": threads}, "file_io_sync": False}
    with TemporaryDirectory() as folder:
        paths = source, own, other = [f"{folder}/{name}.zarr" for name in ("x", "ours", "theirs")]
        shards = shard and (shard,) * 3
        zarr.create_array(
            source, data=x, chunks=(chunk,) * 3, shards=shards, compressors=codecs[codec]
        )

        def ours():
            shutil.rmtree(own, ignore_errors=True)  # As the peer does. Replacing it would sync.
            with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
                main(["downsample", source, "-o", own])

        def theirs():
            shared = tensorstore.Context(context)
            opened = tensorstore.open(
                {"driver": "zarr3", "kvstore": f"file://{source}"}, context=shared
            ).result()
            view = tensorstore.downsample(opened, FACTORS, "mean")
            like = {
                "chunk_layout": opened.chunk_layout,
                "codec": opened.codec,
                "dtype": opened.dtype,
            }
            spec = {
                "driver": "zarr3",
                "kvstore": f"file://{other}",
                "create": True,
                "delete_existing": True,
            }
            tensorstore.open(spec, context=shared, shape=view.shape, **like).result().write(
                view
            ).result()

        measured = figures(ours, theirs)
        check_close(kind, *(zarr.open_array(path)[...] for path in paths[1:]), rounding(x))
    return measured


def geotiff(threads: int, kind: str, compression: str, is_tiled: bool) -> dict[str, float]:
    """`rio overview` adds the half to its input, so each turn of both begins with a copy."""
    import rasterio

    x = volume(kind, (1, *RASTER))
    shape = {"count": 1, "height": RASTER[0], "width": RASTER[1], "dtype": kind}
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)}
    options = {"compress": compression, "tiled": is_tiled, "nodata": 0}
    with TemporaryDirectory() as folder:
        source, copy, half = (Path(folder, f"{name}.tif") for name in ("x", "copy", "half"))
        with rasterio.open(source, "w", "GTiff", **shape, **place, **options) as file:
            file.write(x)

        def ours():
            shutil.copy(source, copy), half.unlink(missing_ok=True)
            command(threads, "downsample", copy, "-o", half)

        def theirs():
            shutil.copy(source, copy)
            line = [
                Path(sys.executable).with_name("rio"),
                "overview",
                "--build",
                "2^1..1",
                "--resampling",
                "average",
                copy,
            ]
            subprocess.run(line, env=os.environ | {"GDAL_NUM_THREADS": str(threads)}, check=True)

        measured = figures(ours, theirs)
        theirs()
        with rasterio.open(half) as own, rasterio.open(copy, overview_level=0) as other:
            check_close(kind, own.read(), other.read(), rounding(x))
    return measured


def memory(threads: int, name: str, line: str) -> dict[str, float]:
    import zarr

    writers = {
        "x.npy": np.save,
        "x.ome.tif": write_ome_tiff,
        "deflate.ome.tif": functools.partial(write_ome_tiff, compression="zlib"),
        "x.zarr": lambda path, x: zarr.create_array(path, data=x, chunks=(64,) * 3),
    }
    peaks = {}
    for title, shape in {
        "1x": (128, 1024, 1024),
        "10x deeper": (1280, 1024, 1024),
        "10x all round": (276, 2206, 2206),
    }.items():
        with TemporaryDirectory() as folder:
            writers[name](source := Path(folder, name), tiled("uint16", shape))
            verb, output = line.split()
            peaks[title] = (
                command(threads, verb, source, "-o", Path(folder, output))["peak"] / 2**20
            )
    return peaks


TABLES = {
    "A 1 GiB OME-TIFF as a pyramid of four levels": (WHOLE, pyramid, [(None,), ("zlib",)]),
    "Halving Zarr into Zarr, beside tensorstore": (
        NOTE,
        between_files,
        [
            (kind, chunk, shard, codec)
            for kind in ("uint8", "uint16")
            for chunk, shard in ((64, None), (128, None), (32, 128), (64, 256), (128, 512))
            for codec in ("zstd", "blosc")
        ],
    ),
    "Halving a GeoTIFF, beside rio overview": (
        WHOLE,
        geotiff,
        [
            ("uint16", "deflate", True),
            ("float32", "deflate", True),
            ("uint8", "lzw", False),
            ("uint16", "zstd", True),
        ],
    ),
    "Memory of the commands": (
        "Peak resident MiB, for 256 MiB and for ten times that.",
        memory,
        [
            ("x.ome.tif", "pyramid y.ome.zarr"),
            ("deflate.ome.tif", "pyramid y.ome.zarr"),
            ("x.npy", "downsample y.npy"),
            ("x.zarr", "downsample y.zarr"),
        ],
    ),
}


def run(options: Options, report: Report) -> None:
    for threads in options.threads:
        sd.set_num_threads(threads)
        for title, (note, measure, cases) in TABLES.items():
            table = report.table(with_threads(title, threads), note)
            for case in cases:
                name = " ".join(str(part) for part in case if part is not None) or "plain"
                if options.selects(f"{title} {name}"):
                    table.add(name, measure(threads, *case))
