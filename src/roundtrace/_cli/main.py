"""The `roundtrace` command."""

import argparse
import asyncio
import importlib.util
import math
import os
import sys
from collections.abc import Sequence
from functools import partial

from roundtrace._api.setup import flush, setup
from roundtrace._base.version import VERSION
from roundtrace._export.destination import destination, sdk_is_disabled


def _share(value: str) -> float:
    try:
        share = float(value.removesuffix("%")) / (100 if value.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"{value!r} is not a share such as 0.3 or 30%")
    return share


def _above_zero(kind: type[float], what: str, value: str) -> float:
    try:
        number = kind(value.removeprefix("$"))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{value!r} is not {what} above 0")
    return number


def _add_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--content", action="store_true", help="record prompts, replies, arguments and results")
    rounds = partial(_above_zero, int, "a whole number")
    add("--max-tool-rounds", type=rounds, metavar="N", help="then have the model answer")
    add("--repeats", action="store_true", help="point out repeated calls, and end a stuck loop")
    dollars = partial(_above_zero, float, "a number of dollars")
    add("--max-cost", type=dollars, metavar="USD", help="a budget, which ends in an answer")
    add("--name", help="of the run (default: the program's)")
    add("--console", action="store_true", help="print the run even if it is exported")
    add("-m", dest="module", action="store_true", help="the program is a module, as in python -m")
    add("program", nargs=argparse.REMAINDER, help="a script or a module, and its arguments")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "roundtrace", description="OpenTelemetry for an LLM agent's loop"
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="trace agents that talk to a scripted model")
    demo.add_argument(
        "--traffic", action="store_true", help="send a mix of runs to the OTLP endpoint"
    )
    demo.add_argument(
        "--duration",
        type=partial(_above_zero, float, "a number of seconds"),
        metavar="SECONDS",
        help="of the traffic (default: 300)",
    )
    demo.add_argument(
        "--refusal-rate",
        type=_share,
        metavar="SHARE",
        help="of its rounds that the model refuses (default: 0.01)",
    )
    usage = "roundtrace run [options] (script.py | -m module) [arguments]"
    _add_run(commands.add_parser("run", help="trace an unedited program as one run", usage=usage))
    commands.add_parser("doctor", help="check the endpoint and the installed SDKs")
    return parser


def _demo(arguments: argparse.Namespace) -> str | None:
    """Returns what went wrong, if anything did."""
    if importlib.util.find_spec("openai") is None:
        return "the demo needs the OpenAI SDK: install roundtrace with its [demo] extra"
    if sdk_is_disabled():
        return "the demo can record nothing while OTEL_SDK_DISABLED is true"
    if not arguments.traffic and (arguments.duration or arguments.refusal_rate is not None):
        return "--duration and --refusal-rate go with --traffic"
    try:
        exports = bool(destination("traces") or destination("metrics"))
    except ValueError as error:
        return str(error)
    if arguments.traffic and not exports:
        return "--traffic needs OTEL_EXPORTER_OTLP_ENDPOINT, such as http://localhost:4318"
    service = os.environ.get("OTEL_SERVICE_NAME") or "roundtrace-demo"
    setup(service_name=service, console=not arguments.traffic)
    if arguments.traffic:
        from .demo.traffic import Traffic

        traffic = Traffic(0.01 if arguments.refusal_rate is None else arguments.refusal_rate)
        print("Sending runs from a scripted model. Ctrl-C stops.", flush=True)
        asyncio.run(traffic.send(arguments.duration or 300))
        print(f"Done: {traffic.summary()}")
    else:
        from .demo.tour import tour

        asyncio.run(tour())
    if exports:
        if not flush():
            return "the OTLP endpoint did not take the telemetry; try `roundtrace doctor`"
        print(f"\nExported over OTLP as the service {service!r}.")
    return None


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from .script import run_script

    if arguments.program[:1] == ["--"]:
        del arguments.program[0]
    if not arguments.program:
        parser.error("run needs a script, or -m and a module")
    if not (arguments.module or os.path.exists(arguments.program[0])):
        parser.error(f"there is no script {arguments.program[0]!r}; give it without `python`")
    try:
        destination("traces"), destination("metrics")
    except ValueError as error:
        parser.error(str(error))
    return run_script(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "run":
        return _run(parser, arguments)
    try:
        if arguments.command == "doctor":
            from .doctor import doctor

            return 0 if doctor() else 1
        problem = _demo(arguments)
    except KeyboardInterrupt:
        return 130
    if problem:
        print(f"roundtrace: {problem}", file=sys.stderr)
    return 1 if problem else 0
