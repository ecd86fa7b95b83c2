"""Time strida beside other libraries, and print the results as Markdown tables."""

import argparse
import sys
from pathlib import Path

import strida as sd
from benchmarks import (
    backward,
    cliffs,
    compiled,
    decoding,
    eager,
    files,
    filters,
    forward,
    graphs,
    images,
    latency,
    layers,
    models,
    networks,
    peers,
    products,
    quantised,
    recurrent,
    scaling,
    sessions,
    streams,
    training,
    volumes,
)
from benchmarks.checks import Mismatch
from benchmarks.gpu import races
from benchmarks.options import Options
from benchmarks.report import Report

SUITES = {
    "forward": forward.run,
    "backward": backward.run,
    "images": images.run,
    "latency": latency.run,
    "scaling": scaling.run,
    "eager": eager.run,
    "graphs": graphs.run,
    "networks": networks.run,
    "layers": layers.run,
    "products": products.run,
    "recurrent": recurrent.run,
    "sessions": sessions.run,
    "streams": streams.run,
    "decoding": decoding.run,
    "quantised": quantised.run,
    "compiled": compiled.run,
    "training": training.run,
    "accelerate": training.run_accelerated,
    "volumes": volumes.run,
    "files": files.run,
    "filters": filters.run,
    "cliffs": cliffs.run,
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a positive number, got {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--threads", nargs="+", type=positive, default=[1, 2], metavar="N", help="default: 1 2")
    add("--only", default="", metavar="SUBSTRING", help="run the cases whose name contains this")
    add("--batch", nargs="+", type=positive, default=[1, 32], metavar="N", help="default: 1 32")
    add("--peers", nargs="+", choices=[*peers.TITLES, "none"], default=[*peers.TITLES])
    add("--device", default="cpu", help="on a GPU, one suite has pooling, matmul and ResNet-50")
    add("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = make_parser()
    arguments = parser.parse_args()
    for suite in arguments.suites:
        if suite not in SUITES:
            parser.error(f"unknown suite {suite!r}; choose from {', '.join(SUITES)}")
    if arguments.suites and arguments.device != "cpu":
        parser.error("--device has one suite, so name none")
    if "none" in arguments.peers and len(arguments.peers) > 1:
        parser.error("--peers none cannot be combined with a peer")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    chosen = [name for name in peers.TITLES if name in arguments.peers]
    options = Options(arguments.threads, arguments.batch, arguments.only, chosen, arguments.device)
    report = Report()
    try:
        chosen_suites = [SUITES[suite] for suite in arguments.suites or SUITES]
        for suite in chosen_suites if options.device == "cpu" else [races.run]:
            suite(options, report)
    except (Mismatch, peers.MissingPeer, models.MissingModel, sd.DeviceError) as error:
        sys.exit(f"error: {error}")
    finally:
        # A full run is long, so keep what was measured before a failure or an interrupt.
        if arguments.json and report.tables:
            report.save(arguments.json)
    if not report.tables:
        sys.exit(f"error: no case's name contains {options.only!r}")


if __name__ == "__main__":
    main()
