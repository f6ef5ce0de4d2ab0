"""Cost by tool: how much of a conversation's input is the results of each tool.

What a request's input has grown by, less the model's own last turn, is what its new results added.
Those tokens are paid for again in each later round, until the history is cut.
"""

from operator import itemgetter

from roundtrace._base.prices import Price
from roundtrace._base.records import Usage

Shares = list[tuple[str, float, float | None]]
"""For each tool: its label, its input tokens in one round, and their cost."""

_FRAMING = 4  # A result takes a few tokens even if it is empty.
_LEAST_TO_LEARN_FROM = 200
_PIECES_KEPT = 512
_size_of = itemgetter(1)
# If the input grows by less than this share of our guess, something else must have left it.
_LEAST_OF_A_BLIND_GUESS, _LEAST_OF_A_LEARNED_GUESS = 0.33, 0.6


class Carried:
    """Follows one conversation. Sizes are guessed tokens, which mostly serve to split real ones."""

    def __init__(self) -> None:
        self._new: list[tuple[str | None, float]] = []
        self._pieces: list[tuple[str | None, float]] = []
        """What the input has grown by, the oldest first. None stands for all that is no result."""
        self._by_tool: dict[str, float] = {}
        self._densities: dict[str | None, float] = {}
        """For each tool, how many real tokens its results have for one guessed token."""
        self._last: Usage | None = None
        self._length = 0
        self._preamble = 0.0
        """The tokens that came before all the pieces."""
        self._is_being_cut = False

    def add(self, tool: str | None, size: float) -> None:
        """A result enters the next request. With no tool, it is something else beside those."""
        self._new.append((tool, (size + _FRAMING) * self._densities.get(tool, 1)))

    def count(self, usage: Usage, length: int | None, price: Price | None) -> Shares:
        """Take in a round. `length` is its number of messages, if it carried the whole history."""
        tokens, last = usage.input_tokens or 0, self._last
        self._is_being_cut |= length is not None and length <= self._length
        self._last, self._length = usage, length or 0
        guess = sum(map(_size_of, self._new))
        before, entering = 0, min(guess, tokens)
        if last is None:
            self._preamble = tokens - entering
        else:
            before = last.input_tokens or 0
            entering = self._take_growth(tokens - before, last, entering)
        old, by_tool = self._by_tool, self._by_tool.copy()
        for tool, each in self._new:
            self._pieces.append((tool, share := entering * each / guess))
            if tool is not None:
                by_tool[tool] = by_tool.get(tool, 0) + share
        self._by_tool, self._new = by_tool, []
        if len(self._pieces) > _PIECES_KEPT + len(by_tool):
            self._merge_the_oldest(len(self._pieces) - _PIECES_KEPT // 2)
        if price is None:
            return [(tool, carried, None) for tool, carried in by_tool.items()]
        old_rate = _rate(price, usage, self._preamble, before)
        new_rate = _rate(price, usage, before, tokens)
        return [
            (tool, carried, carried * new_rate + old.get(tool, 0) * (old_rate - new_rate))
            for tool, carried in by_tool.items()
        ]

    def _take_growth(self, growth: int, last: Usage, guess: float) -> float:
        """How many of the new tokens are results. The rest is noted as the model's own turn."""
        turn: float = last.output_tokens or 0
        if last.reasoning_tokens:  # Some providers send reasoning back to the model, and some not.
            spoken = max(turn - last.reasoning_tokens, 0)
            turn = min(turn, spoken, key=lambda tokens: abs(growth - tokens - guess))
        tools = dict(self._new).keys()
        is_learned = tools <= self._densities.keys()
        least = guess * (_LEAST_OF_A_LEARNED_GUESS if is_learned else _LEAST_OF_A_BLIND_GUESS)
        self._is_being_cut |= growth < least
        if self._is_being_cut and growth < turn + guess:
            self._pieces.append((None, turn))
            self._drop_oldest(turn + guess - growth)
            return guess
        if not guess or growth - turn < least:
            turn = max(growth - guess, 0)
        elif guess > _LEAST_TO_LEARN_FROM and not self._is_being_cut:
            for tool in tools:
                self._densities[tool] = self._densities.get(tool, 1) * (growth - turn) / guess
        self._pieces.append((None, turn))
        return growth - turn

    def _merge_the_oldest(self, count: int) -> None:
        merged: dict[str | None, float] = {}
        for tool, size in self._pieces[:count]:
            merged[tool] = merged.get(tool, 0) + size
        self._pieces[:count] = merged.items()

    def _drop_oldest(self, tokens: float) -> None:
        """Trimming, summaries and the clearing of results all begin with the oldest messages."""
        pieces, by_tool = self._pieces, self._by_tool
        while tokens > 0 and pieces:
            tool, size = pieces.pop(0)
            if size > tokens:
                pieces.insert(0, (tool, size - tokens))
            if tool in by_tool:
                by_tool[tool] -= min(size, tokens)
                if by_tool[tool] < 1:
                    del by_tool[tool]
            tokens -= size


def _rate(price: Price, usage: Usage, start: float, end: float) -> float:
    """The dollars for one token of this stretch of the input. A cache holds the input's start."""
    read, rate = usage.cache_read_tokens or 0, price.input
    if usage.cache_write_tokens and price.cache_write is not None:
        written = usage.cache_write_tokens / max((usage.input_tokens or 0) - read, 1)
        rate += (price.cache_write - rate) * min(written, 1)
    if read > start and end > start and price.cache_read is not None:
        rate += (price.cache_read - rate) * min((read - start) / (end - start), 1)
    return rate / 1e6
