"""Sends runs in which every content attribute is full: `send_largest.py 6`."""

import sys
from pathlib import Path

import anthropic

import roundtrace

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.model import Model
from support.wire import Turn

PHRASES = ("private words ", "private 日本語 🙂 ", 'private <a href="x">&\\\n')


def texts(label, phrase):
    """More than an attribute holds, and no stretch of it is like another."""
    return ["".join(f"{label} {i}.{j} {phrase}" for j in range(1200)) for i in range(12)]


def blocks(label, phrase):
    return [{"type": "text", "text": text} for text in texts(label, phrase)]


@roundtrace.tool
def search(pages):
    return {"found": pages[::-1]}


@roundtrace.agent(name="largest", capture_content="full")
def largest(phrase):
    reply = {"id": "reply", "type": "message", "role": "assistant", "model": "m1"}
    reply |= {"content": blocks("reply", phrase), "stop_reason": "end_turn"}
    model.plays(Turn(body=reply | {"usage": {"input_tokens": 1, "output_tokens": 1}}))
    client.messages.create(
        model="m1",
        max_tokens=100,
        system=blocks("rule", phrase),
        messages=[{"role": "user", "content": blocks("question", phrase)}],
        tools=[{"name": name, "input_schema": {}} for name in texts("tool", phrase)],
    )
    search(texts("page", phrase))


model = Model()
model.strict = False
client = anthropic.Anthropic(base_url=model.url, api_key="fake")
for serial in range(int(sys.argv[1])):
    largest(f"run {serial} {PHRASES[serial % len(PHRASES)]}")
    assert roundtrace.flush(30)
