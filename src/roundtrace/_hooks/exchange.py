"""One intercepted call: the lifecycle that every SDK's hook shares."""

import time
from functools import partial
from http import HTTPStatus
from typing import Any

from roundtrace._base.records import Endpoint, Reply
from roundtrace._base.safety import contained, report_fault
from roundtrace._formats.base import Format
from roundtrace._formats.endings import refusal_in
from roundtrace._formats.fields import Fields
from roundtrace._loop.conversations import Placement
from roundtrace._runtime.context import Frame, Scope
from roundtrace._runtime.round import Round
from roundtrace._runtime.round_end import abandon_round, end_round
from roundtrace._runtime.round_start import open_round, steer
from roundtrace._runtime.run import RunState
from roundtrace._telemetry import names


class Exchange:
    """A round, as a hook sees it.

    `scope` goes around the SDK's call. Then comes `fail`, `finish`, or a `Watch` on the reply.
    """

    hides_usage = False
    """We asked the stream for its usage, and the caller does not expect that chunk."""
    can_hide_chunks = True
    """False if the caller gets a stream's bytes without their passing through us."""
    status = 200
    """Set by a hook whose client gives an error's status, where an SDK would raise."""

    def __init__(self, run: RunState, format_: Format, round_: Round, streamed: bool) -> None:
        self.run = run
        self.format = format_
        self.round = round_
        self.streamed = streamed
        self.scope = Scope(Frame(run, in_round=True), round_.context)

    def abandon(self) -> None:
        abandon_round(self.run, self.round)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, GeneratorExit):
            self.abandon()
            return
        refusal = None
        with contained("reading an error"):
            refusal = refusal_in(getattr(error, "body", None))
        end_round(self.run, self.round, error, refusal)

    @property
    def is_rejected(self) -> bool:
        return self.status >= HTTPStatus.MULTIPLE_CHOICES

    def reply_to(self, body: Any) -> Reply:
        """Read a whole reply's parsed JSON."""
        if self.is_rejected:
            return Reply(error_code=str(self.status), refusal=refusal_in(body), was_rejected=True)
        if not isinstance(body, list):
            return self.format.reply(body)
        fold = self.format.fold(self.round.keeps_text)  # Gemini may send a stream as one array.
        for chunk in body:
            fold.add(chunk)
        return fold.reply()

    def received(self, body: Any) -> None:
        """Note the whole reply, as parsed JSON or as the SDK's model."""
        self.round.read = partial(self.format.reply, body)

    def finish(self) -> None:
        if not self.keep_for_polling():
            end_round(self.run, self.round)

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
    can_hide_chunks: bool = True,
) -> tuple[Exchange | None, dict[str, Any]]:
    """Open the call's span, and give the changes to make to a copy of the body.

    Raises only `LimitExceeded`. There is no exchange if the request cannot be read.
    """
    try:
        request, exchange = format_.request(body, endpoint), None
    except Exception as fault:
        report_fault("reading a request", fault)
        return None, {}
    request.editable &= editable
    placement = Placement(format_, request)
    changes = steer(run, placement)
    with contained("starting a round"):
        if stream:
            request.parameters[names.STREAM] = True
        exchange = Exchange(run, format_, open_round(run, placement, changes), stream)
        exchange.can_hide_chunks, setting = can_hide_chunks, run.options.get("stream_usage")
        if stream and request.editable and (can_hide_chunks if setting is None else setting):
            asking = format_.ask_for_usage(request, on_any_server=bool(setting))
            exchange.hides_usage = bool(asking) and can_hide_chunks
            changes |= asking
    return exchange, changes
