"""Time every feature beside its fastest peer: `python -m bench [PART ...]`. Prints Markdown tables."""

import argparse
import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

import numpy as np

PARTS = (
    "fits",
    "processes",
    "studies",
    "conversion",
    "generators",
    "chains",
    "reading",
    "accelerator",
    "baseline",
    "nonparametric",
    "economics",
    "truths",
    "hidden",
    "posterior",
    "parametric",
)
HEADINGS = "Work", "Through", "Ours", "First call", "Peer", "Its time", "Ratio", "Target", "Note"


def format_duration(seconds):
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def format_row(result):
    ratio = result.peer_seconds and result.peer_seconds / result.seconds
    missed = ratio and result.target and ratio < result.target
    cells = (
        result.work,
        result.interface,
        format_duration(result.seconds),
        format_duration(result.first_seconds),
        result.peer_name if result.peer_seconds else "",
        format_duration(result.peer_seconds),
        f"{ratio:,.{0 if ratio > 20 else 1 if ratio > 2 else 2}f}×" if ratio else "",
        f"{result.target:.3g}×{', missed' if missed else ''}" if result.target else "",
        ("CHECK FAILED. " if result.results_agree is not None and not result.results_agree else "")
        + result.note,
    )
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--reference", type=Path, help="directory of reference cases")
    parser.add_argument("--baseline", type=Path, help="checkout of commit 4030b44, to compare with")
    parser.add_argument("--quick", action="store_true", help="small inputs only")
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(3)), help="default: a new one")
    arguments = parser.parse_args()
    failed = False
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    if arguments.baseline:
        if not (arguments.baseline / "jaxmarkov").is_dir():
            parser.error(f"--baseline {arguments.baseline} has no directory jaxmarkov")
        os.environ["BENCH_BASELINE"] = str(arguments.baseline.resolve())
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXMARKOV_CACHE"] = cache  # so that first calls do compile
        import jax

        from jaxmarkov.runtime.parallel import get_cpu_count

        machine = f"{jax.devices()[0].device_kind}, {get_cpu_count()} cores"
        print(f"Python {platform.python_version()}, JAX {jax.__version__}, {machine}, seed {arguments.seed}")
        for part in arguments.parts or PARTS:
            print(f"\n### {part.capitalize()}\n\n| {' | '.join(HEADINGS)} |\n|{'---|' * len(HEADINGS)}")
            rng = np.random.default_rng([arguments.seed, PARTS.index(part)])
            for result in importlib.import_module(f"bench.{part}").run(
                arguments.reference, rng, arguments.quick
            ):
                failed |= result.results_agree is not None and not result.results_agree
                print(format_row(result), flush=True)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
