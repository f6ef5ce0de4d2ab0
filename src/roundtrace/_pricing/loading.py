"""genai-prices, which is imported on a thread at the first round."""

import importlib
from typing import Any

from roundtrace._base.background import Preparation


class _PriceList(Preparation):
    def __init__(self) -> None:
        super().__init__("loading prices", self._load)
        self.snapshot: Any = None

    def before_the_thread(self) -> None:
        # genai-prices imports this. OpenAI's SDK uses it if it is in sys.modules, and would fail
        # the caller's request while it is half imported.
        importlib.import_module("httpx2")

    def _load(self) -> None:
        from genai_prices.data_snapshot import get_snapshot

        self.snapshot = get_snapshot()


price_list = _PriceList()
