"""Watches a reply that the caller reads bit by bit: its round ends once, however it ends."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from .._context import adopt
from .exchange import Exchange

# Shows an item to the round. True passes it on, False hides it, and bytes take its place.
Reader = Callable[[Any], bool | bytes]


class Watch:
    """Holds no reference to the stream, so that dropping the stream still frees it."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._round = exchange.round
        self._round.idle = True
        self._overridden: list[tuple[weakref.ref[Any], str]] = []
        self._finalizers: list[Any] = []

    def iterate(
        self, source: Iterable[Any], read: Reader, flush: Callable[[], bytes] = bytes
    ) -> Iterator[Any]:
        round_ = self._round
        try:
            round_.idle = False
            for item in source:
                shown = read(item)
                if shown:
                    round_.idle = True
                    yield item if shown is True else shown
                    round_.idle = False
            rest = flush()
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)
        if rest:
            yield rest

    async def iterate_async(
        self, source: AsyncIterator[Any], read: Reader, flush: Callable[[], bytes] = bytes
    ) -> AsyncIterator[Any]:
        round_ = self._round
        generator = source if isinstance(source, AsyncGenerator) else None
        try:
            round_.idle = False
            step = adopt(generator) if generator else anext(source)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    break
                shown = read(item)
                if shown:
                    round_.idle = True
                    yield item if shown is True else shown
                    round_.idle = False
                step = anext(source)
            rest = flush()
            await self._exchange.wait_for_prices()
        except BaseException as error:
            self._end(error)
            if generator:
                await generator.aclose()
            raise
        self._end(None)
        if rest:
            yield rest

    def override(self, owner: Any, method: str, replacement: Callable[..., Any]) -> None:
        """Replace a method on one object, until the round ends."""
        setattr(owner, method, replacement)
        self._overridden.append((weakref.ref(owner), method))

    def end_on_close(self, owner: Any, original: Callable[[], Any] | None = None) -> None:
        original = original or owner.close

        def close() -> Any:
            try:
                return original()
            finally:
                self._closed()

        self.override(owner, "close", close)

    def end_on_aclose(self, owner: Any) -> None:
        original = owner.aclose

        async def aclose() -> Any:
            try:
                return await original()
            finally:
                self._closed()

        self.override(owner, "aclose", aclose)

    def end_on_drop(self, stream: object) -> None:
        finalizer = weakref.finalize(stream, self._dropped)
        finalizer.atexit = False  # our own exit handler runs while the exporters still work
        self._finalizers.append(finalizer)

    def _closed(self) -> None:
        # An SDK closes the response during a read, just before it reports the end or an error.
        if self._round.idle:
            self._end(GeneratorExit())

    def _dropped(self) -> None:
        self._end(GeneratorExit())

    def _end(self, error: BaseException | None) -> None:
        for finalizer in self._finalizers:
            finalizer.detach()
        while self._overridden:
            owner, method = self._overridden.pop()
            with suppress(AttributeError):
                delattr(owner(), method)
        if error is None:
            self._exchange.finish()
        elif not self._exchange.keep_for_polling():
            self._exchange.fail(error)
