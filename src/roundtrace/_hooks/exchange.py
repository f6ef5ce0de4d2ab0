"""One intercepted call: the lifecycle that every SDK's hook shares."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from .._context import Frame, Scope
from .._formats.base import Fields, Format
from .._recorder import Round
from .._records import Endpoint
from .._safety import contained, report_fault
from .._state import RunState
from .._steering import Placement
from .._telemetry import names
from .._telemetry.prices import price_list


class Exchange:
    """`scope` goes around the SDK's call. Then comes `fail`, `finish`, or a watch on the reply."""

    hides_usage = False
    """We asked the stream for its usage, and the caller does not expect that chunk."""
    _arrived_at: int | None = None

    def __init__(self, run: RunState, format_: Format, round_: Round, streamed: bool) -> None:
        self.run = run
        self.format = format_
        self.round = round_
        self.streamed = streamed
        self.scope = Scope(Frame(run, True), round_.context)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, GeneratorExit):
            self.round.abandon()
            return
        refusal = None
        with contained("reading an error"):
            refusal = self.format.refusal_in(error)
        self.round.end(error, refusal)

    def received(self, body: Any) -> None:
        """Note the whole reply, as parsed JSON or as the SDK's model."""
        self.round.read = partial(self.format.reply, body)

    def finish(self) -> None:
        if not self.keep_for_polling():
            self.round.end(at=self._arrived_at)

    def finish_with(self, body: Any) -> None:
        self.received(body)
        self.finish()

    async def wait_for_prices(self) -> None:
        """The first round may end before the price list has loaded; the loop must not stall."""
        if not price_list.loaded:
            self._arrived_at = time.time_ns()
            await price_list.wait_off_loop()

    def keep_for_polling(self) -> bool:
        """Leave the round open if the provider is still working on it in the background."""
        round_ = self.round
        if not round_.request.background:
            return False
        reply = round_.peek()
        if not (reply.queued and reply.id) or self.run.ending:
            self.run.queued_rounds.pop(reply.id or "", None)
            return False
        round_.idle, round_.active_at, self._arrived_at = True, time.time_ns(), None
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

    Raises only `RoundLimitExceeded`. There is no exchange if the call is not a round.
    """
    try:
        request = format_.request(body, endpoint)
    except Exception as fault:
        report_fault("reading a request", fault)
        return None, {}
    request.editable, placement = editable, Placement(format_)
    changes = run.loop.steer(request, placement)
    if not request.is_round:
        return None, changes
    try:
        if stream:
            request.parameters[names.STREAM] = True
        if changes and format_.messages_key in changes:
            request = replace(request, messages=changes[format_.messages_key])
        exchange = Exchange(run, format_, run.open_round(request, placement), stream)
        if stream and editable and run.settings.stream_usage:
            asking = format_.ask_for_usage(body)
            exchange.hides_usage = bool(asking)
            changes |= asking
    except Exception as fault:
        report_fault("starting a round", fault)
        return None, changes
    return exchange, changes
