"""aiobotocore on each of its HTTP libraries, with the ways to read and close that only it has."""

import asyncio
import gc

import aiobotocore
import pytest
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from support.clients import AWS_KEYS, settled
from support.receiver import run_program
from support.styles import CONVERSE, INVOKE

import roundtrace

pytestmark = pytest.mark.skipif(aiobotocore.__version__ < "4", reason="These came with 4.0.")

OPENINGS = {
    "converse_stream": (CONVERSE, "stream"),
    "invoke_model_with_response_stream": (INVOKE, "body"),
    "invoke_model": (INVOKE, "body"),
}


async def read_into(body):
    buffer, pieces = bytearray(50), []
    while size := await body.readinto(buffer):
        pieces.append(bytes(buffer[:size]))
    return pieces


async def read_all(reply):
    return [piece async for piece in reply]


async def within_block(body):
    async with body as entered:
        return await entered.read()


STEPS = {
    "all": read_all,
    "first": lambda reply: reply.read(9) if hasattr(reply, "read") else anext(reply),
    "into": read_into,
    "block": within_block,
    "aclose": lambda reply: reply.aclose(),
    "close": lambda reply: reply.close(),
}
OF_ANY_REPLY = [
    ("all", "answer"),
    ("first all aclose all", "answer"),
    ("aclose", "cancelled"),
    ("first aclose", "cancelled"),
]
CASES = [
    *[(operation, *case) for operation in OPENINGS for case in OF_ANY_REPLY],
    ("converse_stream", "first aclose all", "cancelled"),
    ("converse_stream", "first close aclose", "cancelled"),
    ("invoke_model", "first close", "cancelled"),
    ("invoke_model", "into", "answer"),
    ("invoke_model", "block", "answer"),
]


@pytest.fixture(params=["aiohttp", "httpx"])
def config(request):
    from aiobotocore.httpxsession import HttpxSession

    return AioConfig(http_session_cls=HttpxSession) if request.param == "httpx" else AioConfig()


@pytest.mark.parametrize(("operation", "steps", "outcome"), CASES)
def test_the_round_ends_with_its_reply(operation, steps, outcome, config, model, clients, captured):
    async def call(client):
        model.reset()
        request, key = OPENINGS[operation]
        reply, seen = (await getattr(client, operation)(**request))[key], []
        for step in steps.split():
            try:
                seen.append(await settled(STEPS[step](reply)))
            except Exception as error:
                seen.append(type(error))
        # The reply is still held here, so it is not its being dropped that ends the round.
        return seen, [span.attributes["roundtrace.round.outcome"] for span in captured.rounds]

    async def both_ways():
        settings = {"endpoint_url": model.url, "config": config, **AWS_KEYS}
        async with get_session().create_client("bedrock-runtime", **settings) as client:
            return await call(client), await roundtrace.agent(call)(client)

    (untraced, _), traced = clients.run(both_ways())
    assert traced == (untraced, [outcome])
    if outcome == "answer":
        assert captured.runs[0].attributes["roundtrace.run.output_tokens"] == 20


@pytest.mark.parametrize("operation", OPENINGS)
def test_a_dropped_reply_is_cancelled(operation, config, model, clients, captured):
    async def drop():
        settings = {"endpoint_url": model.url, "config": config, **AWS_KEYS}
        async with get_session().create_client("bedrock-runtime", **settings) as client:
            await getattr(client, operation)(**OPENINGS[operation][0])

    clients.run(roundtrace.agent(drop)())
    gc.collect()
    clients.run(asyncio.sleep(0.01))
    assert captured.rounds[0].attributes["roundtrace.round.outcome"] == "cancelled"


def test_doctor_when_only_httpx_is_installed():
    source = """
import sys
sys.modules["aiohttp"] = None
from roundtrace._cli.main import main
main(["doctor"])
"""
    report = dict(line.split(maxsplit=1) for line in run_program(source).stdout.splitlines())
    assert report["aiobotocore"] == f"{aiobotocore.__version__}: hooked"
