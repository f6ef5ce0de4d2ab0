"""The OpenAI SDK: Chat Completions and Responses, on any server."""

from typing import Any

from roundtrace._base.records import Endpoint
from roundtrace._formats.openai_chat import CHAT
from roundtrace._formats.openai_responses import RESPONSES
from roundtrace._formats.usage_only import COMPACTION, EMBEDDINGS, OTHER_TEXT
from roundtrace._hooks.endpoints import endpoint_at
from roundtrace._hooks.exchange import Exchange
from roundtrace._runtime.run import RunState

from .stainless import Sdk


class _Poll(Exchange):
    """A poll of a round that runs in the background. If the poll fails, the round stays open."""

    def fail(self, error: BaseException) -> None:
        if not self.keep_for_polling():
            super().fail(error)


class _OpenAI(Sdk):
    formats = {  # noqa: RUF012
        "/chat/completions": CHAT,
        "/responses": RESPONSES,
        "/responses/compact": COMPACTION,
        "/embeddings": EMBEDDINGS,
        "/completions": OTHER_TEXT,
    }

    def endpoint(self, client: Any) -> Endpoint:
        is_azure = any("Azure" in base.__name__ for base in type(client).__mro__)
        provider = "azure.ai.openai" if is_azure else "openai"
        return endpoint_at(str(client.base_url), provider, client.default_query.get("api-version"))

    def resume(self, run: RunState, path: str, stream: bool) -> Exchange | None:
        reply_id = path.removeprefix("/responses/").removesuffix("/cancel")
        round_ = run.queued_rounds.get(reply_id)
        return _Poll(run, RESPONSES, round_, stream) if round_ else None


patch = _OpenAI().patch
