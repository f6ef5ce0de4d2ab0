"""The OpenAI SDK: Chat Completions and Responses, on any server."""

from typing import Any

from .._formats.openai_chat import CHAT
from .._formats.openai_responses import RESPONSES
from .._records import Endpoint
from .._state import RunState
from .endpoints import endpoint_at
from .exchange import Exchange
from .stainless import Sdk


class _Poll(Exchange):
    """A look at a round that runs in the background. If the look fails, the round has not."""

    def fail(self, error: BaseException) -> None:
        if not self.keep_for_polling():
            super().fail(error)


class _OpenAI(Sdk):
    formats = {"/chat/completions": CHAT, "/responses": RESPONSES}  # noqa: RUF012

    def endpoint(self, client: Any) -> Endpoint:
        is_azure = any("Azure" in base.__name__ for base in type(client).__mro__)
        return endpoint_at(str(client.base_url), "azure.ai.openai" if is_azure else "openai")

    def resume(self, run: RunState, path: str, stream: bool) -> Exchange | None:
        reply_id = path.removeprefix("/responses/").removesuffix("/cancel")
        round_ = run.queued_rounds.get(reply_id)
        return _Poll(run, RESPONSES, round_, stream) if round_ else None


patch = _OpenAI().patch
