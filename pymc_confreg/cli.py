"""The ``pymc-confreg`` command. Imports wait until they are needed, so that ``--help`` answers at once."""

import argparse
import contextlib
import functools
import json
import sys
import traceback
from collections.abc import Sequence
from typing import Any, TextIO

import pymc_confreg as cr

_CERTIFIED = 0
_NOT_CERTIFIED = 1
_UNUSABLE_INPUT = 2
_FAILED = 3
_STATUS = (
    f"exit status: {_CERTIFIED} the level is certified; {_NOT_CERTIFIED} it is not; "
    f"{_UNUSABLE_INPUT} the input cannot be used; {_FAILED} an unexpected failure."
)


class _PlainParser(argparse.ArgumentParser):
    """Never asks whether the console has colours, which fails if it is closed."""

    def __init__(self, **options: Any) -> None:
        formatter = functools.partial(argparse.HelpFormatter, color=False)
        options |= {"color": False, "formatter_class": formatter}
        super().__init__(**options)


def _parser() -> argparse.ArgumentParser:
    parser = _PlainParser(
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


def _say(text: str, stream: TextIO) -> None:
    """Print in whatever encoding the console has."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    if not "δ".encode(encoding, "ignore"):
        text = text.replace("δ", "delta")
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _say_json(certified: bool, summary: dict[str, Any], notes: list[str]) -> None:
    report = {"certified": certified, "summary": summary, "notes": notes}
    _say(json.dumps(report, indent=2), sys.stdout)


def _save_and_report(result: Any, arguments: argparse.Namespace) -> int:
    """Save first: nothing that happens to the console may lose the result."""
    if arguments.output:
        result.to_netcdf(arguments.output)
    if arguments.figure:
        cr.plot_region(result).savefig(arguments.figure, dpi=130)
        _say(f"Saved {arguments.figure}", sys.stderr)
    table = cr.summary(result)
    certified = _is_proved(result.verdict)
    if arguments.json:
        rows = json.loads(table.to_json(orient="index", double_precision=15))
        _say_json(certified, rows, table.attrs["notes"])
    else:
        _say(str(table), sys.stdout)
    return _CERTIFIED if certified else _NOT_CERTIFIED


def _run(arguments: argparse.Namespace) -> int:
    try:
        return _save_and_report(_result(arguments), arguments)
    except cr.NotCertifiableError as error:
        if arguments.json:
            _say_json(False, {}, [str(error)])
        _say(f"pymc-confreg: {error}", sys.stderr)
        return _NOT_CERTIFIED
    except (ValueError, OSError) as error:
        message = f"pymc-confreg: {error}"
        if isinstance(error, OSError) and "trace" in arguments:
            message += f" (reading {arguments.trace} or writing the output)"
        _say(message, sys.stderr)
        return _UNUSABLE_INPUT


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        return _run(arguments)
    except Exception:
        # Left to Python, this would exit with 1, and pass for a verdict.
        with contextlib.suppress(OSError, ValueError):
            _say(traceback.format_exc(), sys.stderr)
        return _FAILED
