"""The application of the deployment tests, for every kind of server. A request is one run."""

import asyncio
import os
import sys
import threading

import openai

import roundtrace

TOOLS = [{"type": "function", "function": {"name": "search"}}]
waits_on_the_loop = []
serving = []


def end_an_escaped_child():
    """A child that goes on running the parent's agents would fork again, without limit."""
    if serving and os.getpid() != serving[0]:
        os.write(1, b"escaped\n")
        os._exit(0)


os.register_at_fork(before=end_an_escaped_child)


def noting_waits(wait):
    def noted(*args, **kwargs):
        caller = sys._getframe(1).f_globals["__name__"]
        if caller.startswith("roundtrace") and asyncio._get_running_loop():
            waits_on_the_loop.append(caller)
        return wait(*args, **kwargs)

    return noted


if "gevent" not in sys.modules:
    threading.Event.wait = noting_waits(threading.Event.wait)


def request(messages):
    return {"model": "gpt-4o", "messages": messages, "tools": TOOLS}


def answered(reply):
    message = reply.choices[0].message
    return [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "x"}]


@roundtrace.agent(name="served")
def agent(question):
    serving.append(os.getpid())
    end_an_escaped_child()
    messages = [{"role": "user", "content": question}]
    with openai.OpenAI(max_retries=0) as client:
        messages += answered(client.chat.completions.create(**request(messages)))
        return client.chat.completions.create(**request(messages)).choices[0].message.content


@roundtrace.agent(name="served")
async def async_agent(question):
    messages = [{"role": "user", "content": question}]
    async with openai.AsyncOpenAI(max_retries=0) as client:
        messages += answered(await client.chat.completions.create(**request(messages)))
        reply = await client.chat.completions.create(**request(messages))
    return reply.choices[0].message.content


def wsgi(environ, start_response):
    answer = agent(environ["PATH_INFO"])
    start_response("200 OK", [])
    return [answer.encode()]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        in_thread = scope["path"].startswith("/thread")
        work = asyncio.to_thread(agent, scope["path"]) if in_thread else async_agent(scope["path"])
        answer = await work + "".join(waits_on_the_loop)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": answer.encode()})
