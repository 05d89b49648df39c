"""The ``pymc-confreg`` command. Imports wait until they are needed, so that ``--help`` answers at once."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

import pymc_confreg as cr

_STATUS = "exit status: 0 the level is certified; 1 it is not; 2 the input cannot be used."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pymc-confreg",
        description="Certified confidence regions for whole trajectories.",
        epilog=_STATUS,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="fit the sunspot series and certify a 20-year forecast")
    band = commands.add_parser(
        "band", help="find a certified region for stored predictions", epilog=_STATUS
    )
    certify = commands.add_parser(
        "certify", help="certify limits against stored predictions", epilog=_STATUS
    )
    for command in (band, certify):
        command.add_argument(
            "trace", help="a netCDF trace with predictions or posterior_predictive"
        )
        command.add_argument(
            "--var", action="append", help="a variable to cover; repeat for several (default: all)"
        )
        command.add_argument("--prob", type=float, default=0.95, help="the level (default: 0.95)")
        command.add_argument(
            "--confidence", type=float, default=0.99, help="of the certificate (default: 0.99)"
        )
        command.add_argument(
            "--given",
            choices=["posterior", "draws"],
            default="posterior",
            help="what the claim is about",
        )
        command.add_argument(
            "--by", action="append", help="a dimension whose groups each get their own guarantee"
        )
        command.add_argument("--time-dim", help="the dimension along which trajectories run")
    band.add_argument(
        "--shape", default="band", help="band (default), ellipsoid, union, smallest, ..."
    )
    band.add_argument(
        "--side", choices=["both", "lower", "upper"], default="both", help="the edges to find"
    )
    certify.add_argument(
        "--lower", type=float, help="the lower limit; write --lower=-1e3 if it has a sign and an e"
    )
    certify.add_argument("--upper", type=float, help="the upper limit")
    for command in (demo, band, certify):
        command.add_argument("--seed", type=int, help="makes the run repeatable")
        command.add_argument("--json", action="store_true", help="print the summary as JSON")
        command.add_argument("--output", metavar="FILE.nc", help="save the result")
        command.add_argument(
            "--figure",
            metavar="FILE.png",
            default="sunspots.png" if command is demo else None,
            help="save the plot",
        )
    return parser


def _result(arguments: argparse.Namespace) -> Any:
    if arguments.command == "demo":
        from pymc_confreg import demo

        return demo.run(arguments.seed)
    paths = cr.from_paths(arguments.trace, arguments.var, time_dim=arguments.time_dim)
    options = {name: getattr(arguments, name) for name in ("prob", "confidence", "given", "by")}
    if arguments.command == "band":
        return cr.confidence_region(
            paths, shape=arguments.shape, side=arguments.side, random_seed=arguments.seed, **options
        )
    return cr.certify(
        paths, cr.Band(arguments.lower, arguments.upper), random_seed=arguments.seed, **options
    )


def _is_proved(verdict: Any) -> bool:
    return verdict == "proved" if isinstance(verdict, str) else bool((verdict == "proved").all())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        result = _result(arguments)
        table = cr.summary(result)
        certified = _is_proved(result.verdict)
        rows = json.loads(table.to_json(orient="index", double_precision=15))
        report = {"certified": certified, "summary": rows, "notes": table.attrs["notes"]}
        print(json.dumps(report, indent=2) if arguments.json else table)
        if arguments.output:
            result.to_netcdf(arguments.output)
        if arguments.figure:
            cr.plot_region(result).savefig(arguments.figure, dpi=130)
            print(f"Saved {arguments.figure}", file=sys.stderr)
    except (ValueError, OSError) as error:
        refused = isinstance(error, cr.NotCertifiableError)
        if refused and arguments.json:
            print(json.dumps({"certified": False, "summary": {}, "notes": [str(error)]}, indent=2))
        source = (
            f" (reading {arguments.trace} or writing the output)"
            if isinstance(error, OSError) and "trace" in arguments
            else ""
        )
        print(f"pymc-confreg: {error}{source}", file=sys.stderr)
        return 1 if refused else 2
    return 0 if certified else 1
