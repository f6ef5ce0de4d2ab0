"""A whole guarded run through the loop's logic alone: no SDK, tracer, lock or clock."""

import itertools
import json

import pytest
from support import wire

from roundtrace import RepeatGuard, RoundLimitExceeded, ToolRefused
from roundtrace._base.records import Endpoint
from roundtrace._formats.openai_chat import CHAT
from roundtrace._loop.conversations import Placement
from roundtrace._loop.loop import Loop, Summary

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("fetch", "search")]


def test_a_run_that_is_noticed_warned_refused_and_stopped():
    loop = Loop({"max_tool_rounds": 5, "repeats": RepeatGuard(2, None, 3)})
    history, log = [{"role": "user", "content": "Find it."}], []
    with pytest.raises(RoundLimitExceeded):
        for index in itertools.count():
            body = {"model": "gpt-4o", "messages": history, "tools": TOOLS}
            placement = Placement(CHAT, CHAT.request(body, Endpoint("openai")))
            changes = loop.before_request(placement, now=10 * index)
            sent = json.dumps(loop.with_sent_text(placement, history) or history)
            events = [event.name for event in loop.take_events()]

            calls = [("fetch", {}), ("search", {"page": index})]
            reply = wire.chat(wire.Turn(calls=calls, ids=[f"f{index}", f"s{index}"]), body, False)
            loop.after_reply(placement, CHAT.reply(reply), index, at=10 * index + 1)

            call, _, refusal = loop.admit_tool("fetch", {}, after_round=-1, now=10 * index + 2)
            loop.tool_finished(
                call, "refused" if refusal else "error", None if refusal else OSError()
            )
            history.append(reply["choices"][0]["message"])
            for call_id in f"f{index}", f"s{index}":
                history.append({"role": "tool", "tool_call_id": call_id, "content": "Nothing."})
            kind = refusal and (isinstance(refusal, ToolRefused), isinstance(refusal, OSError))
            log.append((events, sent.count("[Runtime notice"), changes, kind))

    like_the_failure, plain = (True, True), (True, False)
    assert log == [
        ([], 0, {}, None),
        ([], 0, {}, None),
        (["repeat_notice", "round_warning"], 2, {}, None),
        ([], 2, {}, like_the_failure),
        (["round_warning"], 3, {}, like_the_failure),
        (["round_limit"], 3, {"tool_choice": "none"}, plain),
        ([], 3, {"tool_choice": "none"}, plain),
    ]
    assert loop.close(at=99) == Summary(14, 4, 1, limit_reached=True)
    assert [(c.call.id, c.call.asked_at, c.ended_at) for c in loop.take_inferred_calls()] == [
        (f"s{index}", 10 * index + 1, 10 * index + 10) for index in range(7)
    ]
    assert "[Runtime notice" not in json.dumps(history)
