"""Names the provider behind a base URL."""

import re
from functools import lru_cache
from urllib.parse import urlsplit

from roundtrace._base.records import Endpoint, short
from roundtrace._base.vendors import VENDORS

_PROVIDER_BY_DOMAIN = {domain: name for name, each in VENDORS.items() for domain in each.domains}
_BEDROCK = re.compile(r"(^|\.)bedrock-[\w.-]+\.(amazonaws\.com|api\.aws)$")
_VERTEX = re.compile(r"aiplatform\.([\w.-]+\.)?googleapis\.com$")
_OLLAMA_PORT = 11434


def _provider_at(host: str, port: int | None) -> str | None:
    labels = host.split(".")
    for start in range(len(labels)):
        if provider := _PROVIDER_BY_DOMAIN.get(".".join(labels[start:])):
            return provider
    if _BEDROCK.search(host):
        return "aws.bedrock"
    if _VERTEX.search(host):
        return "gcp.vertex_ai"
    return "ollama" if port == _OLLAMA_PORT else None


@lru_cache(maxsize=256)
def endpoint_at(url: str, client_provider: str, api_version: str | None = None) -> Endpoint:
    """`client_provider` is the provider that the client was made for, assumed for other hosts."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    known = _provider_at(host, port)
    provider = known or client_provider
    if provider.startswith("azure.") and client_provider.startswith("azure."):
        provider = client_provider
    address = f"{parts.scheme}://{host}{parts.path}"
    return Endpoint(provider, short(host), port, address, known is not None, api_version)
