"""What is particular to each vendor, as data. Code elsewhere reads these tables."""

import re
from typing import Literal, NamedTuple

from .records import RefusalReason


class Vendor(NamedTuple):
    """A provider that we know by its hosts."""

    domains: tuple[str, ...] = ()
    price_list: str | None = None
    """Its id in genai-prices, if that is not the provider's name."""
    streams_usage_when_asked: bool = False
    """It takes `stream_options`. Others send the usage unasked, or may answer 400 to the option."""


VENDORS = {
    "anthropic": Vendor(("anthropic.com",), streams_usage_when_asked=True),
    "aws.bedrock": Vendor((), "aws", streams_usage_when_asked=True),
    "azure.ai.inference": Vendor(("models.ai.azure.com", "services.ai.azure.com"), "azure"),
    "azure.ai.openai": Vendor(("openai.azure.com", "cognitiveservices.azure.com"), "azure", True),
    "cerebras": Vendor(("cerebras.ai",)),
    "cohere": Vendor(("cohere.ai", "cohere.com")),
    "crusoe": Vendor(("crusoecloud.com",)),
    "databricks": Vendor(("databricks.com", "azuredatabricks.net")),
    "deepinfra": Vendor(("deepinfra.com",), streams_usage_when_asked=True),
    "deepseek": Vendor(("deepseek.com",), streams_usage_when_asked=True),
    "fireworks": Vendor(("fireworks.ai",)),
    "gcp.gemini": Vendor(("generativelanguage.googleapis.com",), "google", True),
    "gcp.vertex_ai": Vendor((), "google", streams_usage_when_asked=True),
    "groq": Vendor(("groq.com",), streams_usage_when_asked=True),
    "huggingface": Vendor(("huggingface.co",), streams_usage_when_asked=True),
    "ibm.watsonx.ai": Vendor(("ml.cloud.ibm.com",)),
    "minimax": Vendor(("minimax.io", "minimaxi.com"), streams_usage_when_asked=True),
    "mistral": Vendor(("mistral.ai",)),
    "moonshot_ai": Vendor(("moonshot.ai", "moonshot.cn"), "moonshotai", True),
    "novita": Vendor(("novita.ai",), streams_usage_when_asked=True),
    "nvidia": Vendor(("nvidia.com",), streams_usage_when_asked=True),
    "ollama": Vendor(("ollama.com",), streams_usage_when_asked=True),
    "openai": Vendor(("openai.com",), streams_usage_when_asked=True),
    "openrouter": Vendor(("openrouter.ai",)),
    "perplexity": Vendor(("perplexity.ai",)),
    "sambanova": Vendor(("sambanova.ai",), streams_usage_when_asked=True),
    "snowflake": Vendor(("snowflakecomputing.com",)),
    "together": Vendor(("together.ai", "together.xyz")),
    "x_ai": Vendor(("x.ai",), "x-ai", streams_usage_when_asked=True),
    "zai": Vendor(("z.ai",)),
}
UNKNOWN_VENDOR = Vendor()
FIRST_AZURE_VERSION_WITH_STREAM_USAGE = "2024-09"

CLOSED_MODELS = {
    "openai": re.compile(r"gpt-(?!oss|2|j|neo)|chatgpt-|o\d|codex-|text-embedding-(3|ada)"),
    "anthropic": re.compile(r"claude-"),
    "google": re.compile(r"gemini-"),
    "x-ai": re.compile(r"grok-(?![12])"),
}
"""By price list: the start of the names of models that nobody can run on a server of their own."""

REGIONAL_PREMIUM = 1.1
DEARER_REGIONS = [
    (re.compile(host), re.compile(model))
    for host, model in (
        (r"^\w\w\.api\.openai\.com$", r"gpt-(5\.[4-9]|[6-9])"),
        (
            r"-aiplatform\.googleapis\.com$|\.rep\.googleapis\.com$",
            r"claude-[a-z]+-(4-[5-9]|[5-9])",
        ),
    )
]
"""Hosts that charge the premium for these models, which genai-prices does not list."""

USUAL_TIERS = frozenset({"auto", "default", "standard", "on_demand"})
DEARER_TIERS = frozenset({"priority", "fast", "ultrafast", "optimized"})

Ending = Literal["done", "truncated", "error"] | RefusalReason

_ENDINGS: dict[Ending, str] = {
    "done": """
        stop stop_sequence end_turn complete completed eos eos_token pause_turn compaction steered
        tool_calls tool_call tool_use function_call load unload
    """,
    "truncated": """
        length model_length max_tokens max_output_tokens max_messages max_len continuation
        model_context_window_exceeded reasoning_deadline_exceeded error_limit time_limit repetition
    """,
    "error": """
        error abort cancelled timeout server_timeout network_error insufficient_system_resource
        engine_overloaded schema_enforcement_failed malformed_model_output malformed_tool_use
        function_call_filter malformed_function_call malformed_response unexpected_tool_call
        too_many_tool_calls missing_thought_signature language no_image image_other
    """,
    "declined": "refusal",
    "content_filter": """
        content_filter content_filtered sensitive safety recitation blocklist prohibited_content
        spii image_safety image_prohibited_content image_recitation escalation pup_limited_disabled
        error_toxic
    """,
    "guardrail": "guardrail_intervened model_armor",
}
ENDINGS = {reason: ending for ending, reasons in _ENDINGS.items() for reason in reasons.split()}
"""What each finish reason of any vendor means, in lower case."""

POLICY_ERRORS = frozenset(
    {
        "content_filter",
        "content_policy_violation",
        "ContentFiltered",
        "ResponsibleAIPolicyViolation",
        "bio_policy",
        "cyber_policy",
        "image_content_policy_violation",
        "misalignment_policy_violation",
        "data_inspection_failed",  # Alibaba
        "1301",  # Z.ai
    }
)
"""An error's code or type that stands for a blocked request."""
POLICY_MESSAGES = ("content filtering policy", "Content Exists Risk", "requires moderation")
"""Anthropic, DeepSeek and OpenRouter say so only in the error's message."""

# Where servers that imitate OpenAI put these counts, if not in OpenAI's own place.
CACHE_READ_KEYS = (
    "prompt_cache_hit_tokens",  # DeepSeek
    "num_cached_tokens",  # Mistral
    "cached_tokens",  # Moonshot, Together
    "cache_read_input_tokens",  # Databricks, LiteLLM's proxy
)
CACHE_WRITE_KEYS = ("cache_creation_input_tokens", "cache_creation_tokens")
BILLED_EXTRAS = {
    "num_search_queries": "web_searches",  # Perplexity
    "citation_tokens": "citations",  # Perplexity
    "num_sources_used": "search_sources",  # xAI
    "num_server_side_tools_used": "hosted_tools",  # xAI
    "prompt_audio_seconds": "audio_input",  # Mistral
}
"""Counts in a usage that are billed beside the tokens, and our name for each."""
STATED_CHARGES = {
    "cost": 1.0,  # OpenRouter, Perplexity, gateways
    "estimated_cost": 1.0,  # DeepInfra
    "cost_in_usd_ticks": 1e-10,  # xAI
}
"""Where a usage states its charge, and the dollars of one unit."""
