"""A read-ahead, write-behind pipeline, which overlaps decoding and encoding with inference."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Self, TypeVar

_Item = TypeVar("_Item")


class IoPipeline(Generic[_Item]):
    """While the caller processes one item, one thread reads the next item and another writes the previous result.

    At most three items are in progress at a time, however slow a stage is. Reading starts when the `with` block is
    entered, and leaving it waits for the last write. An exception in a read or a write is raised in the caller's
    thread when it next waits for that stage.

        with IoPipeline(map(read, paths)) as pipeline:
            for item in pipeline:
                pipeline.submit_write(write, process(item))

    Args:
        items: A lazy iterable whose iteration does the reading. No item may be None.
        is_large: Returns True for an item that needs too much memory to overlap the previous write.
    """

    def __init__(self, items: Iterable[_Item], is_large: Callable[[_Item], bool] | None = None) -> None:
        self._items = iter(items)
        self._is_large = is_large
        self._executor = ThreadPoolExecutor(max_workers=2)
        self._pending_write: Future[None] | None = None

    def __enter__(self) -> Self:
        self._start_read()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._wait_for_write()
        finally:
            self._executor.shutdown()

    def __iter__(self) -> Iterator[_Item]:
        while (item := self._pending_read.result()) is not None:
            if self._is_large and self._is_large(item):
                self._wait_for_write()
            self._start_read()
            yield item

    def submit_write(self, write: Callable[..., None], *arguments: Any) -> None:
        """Wait for the previous write, and then start `write(*arguments)` in the background."""
        self._wait_for_write()
        self._pending_write = self._executor.submit(write, *arguments)

    def _start_read(self) -> None:
        self._pending_read: Future[_Item | None] = self._executor.submit(next, self._items, None)

    def _wait_for_write(self) -> None:
        if self._pending_write:
            self._pending_write.result()
