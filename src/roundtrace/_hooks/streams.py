"""Watches a reply that the caller reads bit by bit: its round ends once, however it ends."""

import inspect
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from roundtrace._base.asyncs import adopt
from roundtrace._pricing.loading import price_list

from .exchange import Exchange
from .readers import Reader


class Watch:
    """Ends a round when its stream runs out, fails, is closed or is dropped.

    It holds no reference to the stream, so that dropping the stream still frees it.
    """

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self._round = exchange.round
        self._round.idle = True
        self._overridden: list[tuple[weakref.ref[Any], str]] = []
        self._finalizer: Any = None

    def iterate(self, source: Iterable[Any], reader: Reader) -> Iterator[Any]:
        round_, skim, now = self._round, reader.skim, time.time_ns
        try:
            round_.idle = False
            for item in source:
                round_.active_at = now()
                if shown := skim(item) or reader.read(item):
                    round_.idle = True
                    yield item if shown is True else shown
                    round_.idle = False
        except BaseException as error:
            self.end(error)
            raise
        rest = reader.flush()
        self.end(None)
        if rest:
            yield rest

    async def iterate_async(self, source: AsyncIterator[Any], reader: Reader) -> AsyncIterator[Any]:
        round_, skim, now = self._round, reader.skim, time.time_ns
        generator = source if isinstance(source, AsyncGenerator) else None
        try:
            round_.idle = False
            await price_list.wait_off_loop()  # Google's streams start from a plain function.
            step = adopt(generator) if generator else anext(source)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    break
                round_.active_at = now()
                if shown := skim(item) or reader.read(item):
                    round_.idle = True
                    yield item if shown is True else shown
                    round_.idle = False
                step = anext(source)
            rest = reader.flush()
        except BaseException as error:
            self.end(error)
            if generator:
                await generator.aclose()
            raise
        self.end(None)
        if rest:
            yield rest

    def override(self, owner: Any, method: str, replacement: Callable[..., Any]) -> None:
        """Replace a method on one object, until the round ends."""
        setattr(owner, method, replacement)
        self._overridden.append((weakref.ref(owner), method))

    def end_on_close(self, owner: Any, method: str = "close", closer: Any = None) -> None:
        """With a `closer`, its method is called in place of the owner's."""
        original = getattr(closer or owner, method)

        def close() -> Any:
            try:
                return original()
            finally:
                self._closed()

        async def close_async() -> Any:
            try:
                return await original()
            finally:
                self._closed()

        self.override(
            owner, method, close_async if inspect.iscoroutinefunction(original) else close
        )

    def end_on_read(self, owner: Any, reader: Reader, size: int) -> None:
        """For a body of `size` bytes that the caller takes through `owner.read`, sync or async."""
        original, left = owner.read, size

        def took(piece: bytes) -> bytes:
            nonlocal left
            reader.read(piece)
            left, self._round.active_at = left - len(piece), time.time_ns()
            if left <= 0 or not piece:
                self.end(None)
            return piece

        async def read_async(*args: Any, **kwargs: Any) -> bytes:
            with self._ending_on_error():
                return took(await original(*args, **kwargs))

        def read(*args: Any, **kwargs: Any) -> bytes:
            with self._ending_on_error():
                return took(original(*args, **kwargs))

        async def read_into(buffer: Any) -> Any:
            with self._ending_on_error():
                count = await type(owner).readinto(owner, buffer)
            took(memoryview(buffer).tobytes()[:count])
            return count

        is_async = inspect.iscoroutinefunction(original)
        self.override(owner, "read", read_async if is_async else read)
        if is_async and hasattr(owner, "readinto"):  # A sync body's `readinto` calls `read`.
            self.override(owner, "readinto", read_into)

    def end_on_drop(self, stream: object) -> None:
        if self._finalizer:
            self._finalizer.detach()
        self._finalizer = weakref.finalize(stream, self._dropped)
        # Our own exit handler ends the round, while the exporters still work.
        self._finalizer.atexit = False

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise

    def _closed(self) -> None:
        # An SDK closes the response during a read, just before it reports the end or an error.
        if self._round.idle:
            self.end(GeneratorExit())

    def _dropped(self) -> None:
        # The caller may have kept the stream's response, and must not find our extra chunk there.
        self._overridden.clear()
        self.end(GeneratorExit())

    def end(self, error: BaseException | None) -> None:
        if self._finalizer:
            self._finalizer.detach()
        while self._overridden:
            owner, method = self._overridden.pop()
            getattr(owner(), "__dict__", {}).pop(method, None)
        if error is None:
            self.exchange.finish()
        elif not self.exchange.keep_for_polling():
            self.exchange.fail(error)


def read_at_once(exchange: Exchange, reader: Reader, content: bytes) -> None:
    """For a client that has read the whole reply before it returns, even if that was a stream."""
    reader.read(content)
    reader.flush()
    exchange.round.first_output_at = exchange.round.finished_at = None
    exchange.finish()
