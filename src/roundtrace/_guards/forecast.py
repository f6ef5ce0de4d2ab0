"""Foresees what a conversation's next rounds will use, from its rounds so far."""

from typing import Any, NamedTuple

from roundtrace._base.prices import Price, token_cost
from roundtrace._base.records import Usage

HIGH_PRICE = Price(input=15, output=75)
"""What a budget assumes of a model that has no price."""

_MARGIN = 1.1
_TOKENS_OF_OUR_TEXT = 40
# A round whose usage is unknown counts as at least this much, so that it always uses the budget up.
_LEAST_INPUT, _LEAST_OUTPUT = 100, 20


class Spend(NamedTuple):
    """An amount of budget. The first three fields are named after `Budget`'s."""

    cost: float = 0
    tokens: float = 0
    rounds: float = 0
    openings: float = 0
    """First requests of conversations that are still to start, whose size is not known yet."""
    guesses: float = 0
    """The same, where nothing has shown that they will come at all."""

    def plus(self, other: "Spend", times: float = 1) -> "Spend":
        cost, tokens, rounds, openings, guesses = other
        return Spend(
            self.cost + times * cost,
            self.tokens + times * tokens,
            self.rounds + times * rounds,
            self.openings + times * openings,
            self.guesses + times * guesses,
        )


NOTHING = Spend()


class Forecast(NamedTuple):
    """What a request will use, and what the answer after it would."""

    request: Spend
    answer: Spend


class Trend:
    """How one conversation's rounds grow. Sizes are guessed tokens, and times are seconds."""

    def __init__(self, like: "Trend | None" = None) -> None:
        """`like` is the trend of another conversation after its first round, for a first guess."""
        self.has_rounds = False
        self.price: Price | None = like.price if like else None
        self.size = 0.0
        """Of the latest request."""
        self.slowest_round: float = like.slowest_round if like else 0
        self.slowest_tools = 0.0
        self.last_output = 0
        self._last_input = 0
        self._unexplained: float = like._unexplained if like else 0
        """How far the reported input was above its size."""
        self._drift = self._growth = 0.0
        self._longest_output: int = like.last_output if like else 0
        self._cached_share = 0.0
        self._writes_cache = False
        self._markup = 1.0
        """The real cost over that of the plain tokens, as for searches or a stated charge."""

    def _input(self, size: float) -> float:
        return max(size + self._unexplained + self._drift, 0)

    def foresee(self, size: float, *, answer_is_cached: bool) -> Forecast:
        tokens = self._input(size)
        growth = max(self._growth, self.last_output, tokens - (self._last_input or tokens))
        answer_share = self._cached_share if answer_is_cached else 0
        return Forecast(
            self._spend(tokens, self._cached_share),
            self._spend(tokens + growth + _TOKENS_OF_OUR_TEXT, answer_share),
        )

    def _spend(self, input_tokens: float, cached_share: float) -> Spend:
        whole, cached = int(input_tokens), int(input_tokens * cached_share)
        usage = Usage(whole, self._longest_output, cached, (whole - cached) * self._writes_cache)
        cost = self._markup * (token_cost(self.price, usage) or 0) if self.price else 0
        return Spend(cost * _MARGIN, (whole + self._longest_output) * _MARGIN, 1)

    def filled_in(self, usage: Usage, size: float, output_size: float) -> Usage:
        """`usage` with a guess in place of each count that is missing."""
        guesses: dict[str, Any] = {}
        if usage.input_tokens is None:
            guesses["input_tokens"] = max(int(self._input(size)), _LEAST_INPUT)
        if usage.output_tokens is None:
            guesses["output_tokens"] = max(int(output_size), _LEAST_OUTPUT)
        return usage + Usage(**guesses) if guesses else usage

    def learn(self, usage: Usage, size: float, cost: float, price: Price, seconds: float) -> None:
        input_tokens, unexplained = usage.input_tokens or 0, (usage.input_tokens or 0) - size
        if self.has_rounds:
            self._drift = max(unexplained - self._unexplained, 0)
            self._growth = max(self._growth, input_tokens - self._last_input)
        else:  # What was borrowed from another conversation has served its turn.
            self._longest_output = self.slowest_round = 0
        self.has_rounds, self.price = True, price
        self._last_input, self._unexplained = input_tokens, unexplained
        self.last_output = usage.output_tokens or 0
        self._longest_output = max(self._longest_output, self.last_output)
        self.slowest_round = max(self.slowest_round, seconds)
        self._cached_share = min((usage.cache_read_tokens or 0) / (input_tokens or 1), 1)
        self._writes_cache = bool(usage.cache_write_tokens)
        plain_cost = token_cost(price, usage)
        self._markup = cost / plain_cost if plain_cost else 1
