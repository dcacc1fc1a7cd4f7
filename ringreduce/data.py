"""Horovod's base classes for data loaders."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any

_END = object()


class BaseDataLoader:
    """A subclass defines __len__() and _iterate(), and may define _process_batch()."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} needs __len__().")

    def _iterate(self) -> Iterable[Any]:
        """One epoch's batches."""
        raise NotImplementedError(f"{type(self).__name__} needs _iterate().")

    def _process_batch(self, batch: Any) -> Any:
        return batch

    def __iter__(self) -> Iterator[Any]:
        return map(self._process_batch, self._iterate())


class _Prefetcher(threading.Thread):
    def __init__(self, loader: Any, size: int) -> None:
        super().__init__(name="ringreduce data loader", daemon=True)
        self._loader, self._closed = loader, False
        self._queue: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(size)

    def run(self) -> None:
        failure = None
        try:
            for batch in self._loader._iterate():
                self._queue.put((batch, None))
                if self._closed:
                    return
        except BaseException as error:
            failure = error
        self._queue.put((_END, failure))

    def batches(self) -> Iterator[Any]:
        while not self._closed:
            batch, failure = self._queue.get()
            if failure:
                raise failure
            if batch is _END:
                return
            yield batch

    def close(self) -> None:
        self._closed = True
        while self.is_alive():
            if not self._queue.empty():
                self._queue.get()
            self.join(0.001)


class AsyncDataLoaderMixin:
    """Listed before a BaseDataLoader among the bases, it fetches batches in a thread. A size of 0 does not.

    Each pass starts afresh, so one that was left early passes nothing on to the next.
    """

    def __init__(
        self, async_loader_queue_size: int = 64, debug_data_loader: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        self.async_loader_queue_size, self.debug_data_loader = async_loader_queue_size, debug_data_loader
        self._prefetcher: _Prefetcher | None = None
        super().__init__(*args, **kwargs)

    def close_async_loader(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()

    def __iter__(self: Any) -> Iterator[Any]:
        self.close_async_loader()
        if self.async_loader_queue_size <= 0:
            yield from map(self._process_batch, self._iterate())
            return
        prefetcher = self._prefetcher = _Prefetcher(self, self.async_loader_queue_size)
        prefetcher.start()
        try:
            yield from map(self._process_batch, prefetcher.batches())
            if self._prefetcher is not prefetcher:  # Ending quietly would cut the epoch short.
                raise RuntimeError(
                    f"a second pass over this {type(self).__name__} has ended the one that was under way. "
                    "Use one loader for each, or async_loader_queue_size=0."
                )
        finally:
            prefetcher.close()
