"""A whole guarded run through the loop's logic alone: no SDK, tracer, lock or clock."""

import itertools
import json

import pytest
from support import wire

from roundtrace import RepeatGuard, RoundLimitExceeded, ToolRefused
from roundtrace._base.records import Endpoint
from roundtrace._formats.openai_chat import CHAT
from roundtrace._loop.conversations import Placement
from roundtrace._loop.loop import Loop, Summary, ToolUse

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("fetch", "search")]


def test_a_run_that_is_noticed_warned_refused_and_stopped():
    loop = Loop({"max_tool_rounds": 5, "repeats": RepeatGuard(2, None, 3)})
    history, log = [{"role": "user", "content": "Find it."}], []
    with pytest.raises(RoundLimitExceeded):
        for index in itertools.count():
            body = {"model": "gpt-4o", "messages": history, "tools": TOOLS}
            placement = Placement(CHAT, CHAT.request(body, Endpoint("openai", "api.openai.com")))
            changes = loop.before_request(placement, now=10 * index)
            sent = json.dumps(loop.with_sent_text(placement, history) or history)
            events = [event.name for event in loop.take_events()]

            calls = [("fetch", {}), ("search", {})]
            reply = wire.chat(wire.Turn(calls=calls, ids=[f"f{index}", f"s{index}"]), body, False)
            loop.after_reply(placement, CHAT.reply(reply), index, at=10 * index + 1)

            call, _, refusal = loop.admit_tool(ToolUse("fetch", {}), now=10 * index + 2)
            loop.tool_finished(
                call, "refused" if refusal else "error", None, None if refusal else OSError()
            )
            history.append(reply["choices"][0]["message"])
            for call_id in f"f{index}", f"s{index}":
                history.append({"role": "tool", "tool_call_id": call_id, "content": "Nothing."})
            assert not refusal or isinstance(refusal.error, ToolRefused)
            forbids = "tool_choice" in changes and (changes["tool_choice"] == "none" or "no tools")
            log.append(
                (events, sent.count("[Runtime notice"), forbids, refusal and refusal.text[:12])
            )

    failing, limit = 'Not run: "fe', "Not run: thi"
    assert log == [
        ([], 0, False, None),
        ([], 0, False, None),
        (["repeat_notice", "repeat_notice", "round_warning"], 3, False, None),
        ([], 3, False, None),
        (["round_warning"], 4, False, failing),
        (["round_limit"], 5, True, limit),
        ([], 5, "no tools", limit),
    ]
    assert loop.close(at=99) == Summary(14, 3, 2, "round_limit")
    assert [(c.call.id, c.call.asked_at, c.ended_at) for c in loop.take_inferred_calls()] == [
        (f"s{index}", 10 * index + 1, 10 * index + 10) for index in range(7)
    ]
    assert "[Runtime notice" not in json.dumps(history)
