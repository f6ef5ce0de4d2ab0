"""The `roundtrace` command."""

import argparse
import asyncio
import importlib.util
import math
import os
import sys
from collections.abc import Sequence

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


def _seconds(value: str) -> float:
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{value!r} is not a number of seconds above 0")
    return seconds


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
        "--duration", type=_seconds, metavar="SECONDS", help="of the traffic (default: 300)"
    )
    demo.add_argument(
        "--refusal-rate",
        type=_share,
        metavar="SHARE",
        help="of its rounds that the model refuses (default: 0.01)",
    )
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


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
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
