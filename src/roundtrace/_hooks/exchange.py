"""One intercepted call: the lifecycle that every SDK's hook shares."""

import time
from functools import partial
from typing import Any

from roundtrace._base.records import Endpoint
from roundtrace._base.safety import contained, report_fault
from roundtrace._formats.base import Fields, Format
from roundtrace._loop.conversations import Placement
from roundtrace._runtime.context import Frame, Scope
from roundtrace._runtime.round import Round
from roundtrace._runtime.run import RunState
from roundtrace._telemetry import names


class Exchange:
    """A round, as a hook sees it.

    `scope` goes around the SDK's call. Then comes `fail`, `finish`, or a `Watch` on the reply.
    """

    hides_usage = False
    """We asked the stream for its usage, and the caller does not expect that chunk."""

    def __init__(self, run: RunState, format_: Format, round_: Round, streamed: bool) -> None:
        self.run = run
        self.format = format_
        self.round = round_
        self.streamed = streamed
        self.scope = Scope(Frame(run, in_round=True), round_.context)

    def abandon(self) -> None:
        self.run.abandon(self.round)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, GeneratorExit):
            self.abandon()
            return
        refusal = None
        with contained("reading an error"):
            refusal = self.format.refusal_in(error)
        self.run.end_round(self.round, error, refusal)

    def received(self, body: Any) -> None:
        """Note the whole reply, as parsed JSON or as the SDK's model."""
        self.round.read = partial(self.format.reply, body)

    def finish(self) -> None:
        if not self.keep_for_polling():
            self.run.end_round(self.round)

    def finish_with(self, body: Any) -> None:
        self.received(body)
        self.finish()

    def keep_for_polling(self) -> bool:
        """Leave the round open if the provider is still working on it in the background."""
        round_ = self.round
        if not round_.request.background:
            return False
        reply = round_.peek()
        if not (reply.queued and reply.id) or self.run.returned_at:
            self.run.queued_rounds.pop(reply.id or "", None)
            return False
        round_.idle, round_.active_at = True, time.time_ns()
        self.run.queued_rounds[reply.id] = round_
        return True


def begin(
    run: RunState,
    format_: Format,
    body: Fields,
    endpoint: Endpoint,
    stream: bool,
    editable: bool = True,
) -> tuple[Exchange | None, dict[str, Any]]:
    """Open a round, and give the changes to make to a copy of the body.

    Raises only `LimitExceeded`. There is no exchange if the call is not a round.
    """
    try:
        request, exchange = format_.request(body, endpoint), None
    except Exception as fault:
        report_fault("reading a request", fault)
        return None, {}
    request.editable, placement = editable, Placement(format_, request)
    changes = run.steer(placement)
    if not request.is_round:
        return None, changes
    with contained("starting a round"):
        if stream:
            request.parameters[names.STREAM] = True
        exchange = Exchange(run, format_, run.open_round(placement, changes), stream)
        if stream and editable and run.options.get("stream_usage"):
            asking = format_.ask_for_usage(body)
            exchange.hides_usage = bool(asking)
            changes |= asking
    return exchange, changes
