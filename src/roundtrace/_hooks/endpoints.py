"""Names the provider behind a base URL."""

import re
from functools import lru_cache
from urllib.parse import urlsplit

from roundtrace._base.records import Endpoint, short

_PROVIDER_BY_DOMAIN = {
    "openai.com": "openai",
    "anthropic.com": "anthropic",
    "openai.azure.com": "azure.ai.openai",
    "cognitiveservices.azure.com": "azure.ai.openai",
    "models.ai.azure.com": "azure.ai.inference",
    "services.ai.azure.com": "azure.ai.inference",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "cerebras.ai": "cerebras",
    "cohere.ai": "cohere",
    "cohere.com": "cohere",
    "crusoecloud.com": "crusoe",
    "databricks.com": "databricks",
    "deepinfra.com": "deepinfra",
    "deepseek.com": "deepseek",
    "fireworks.ai": "fireworks",
    "groq.com": "groq",
    "huggingface.co": "huggingface",
    "minimax.io": "minimax",
    "mistral.ai": "mistral",
    "ml.cloud.ibm.com": "ibm.watsonx.ai",
    "moonshot.ai": "moonshot_ai",
    "moonshot.cn": "moonshot_ai",
    "novita.ai": "novita",
    "nvidia.com": "nvidia",
    "ollama.com": "ollama",
    "openrouter.ai": "openrouter",
    "perplexity.ai": "perplexity",
    "sambanova.ai": "sambanova",
    "snowflakecomputing.com": "snowflake",
    "together.ai": "together",
    "together.xyz": "together",
    "x.ai": "x_ai",
    "z.ai": "zai",
}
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
def endpoint_at(url: str, client_provider: str) -> Endpoint:
    """`client_provider` is the provider that the client was made for, assumed for other hosts."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    provider = _provider_at(host, port) or client_provider
    if provider.startswith("azure.") and client_provider.startswith("azure."):
        provider = client_provider
    return Endpoint(provider, short(host), port, f"{parts.scheme}://{host}{parts.path}")
