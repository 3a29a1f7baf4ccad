"""Independent pieces of work, side by side on the CPU's cores.

Our tensors are so small that torch gains little by sharing each operation out among its threads. Whole chunks share
out well, since torch releases the interpreter's lock while it computes.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from itertools import chain, islice
from typing import Self, TypeVar

import torch

Piece = TypeVar("Piece")
Outcome = TypeVar("Outcome")

# Each holds a chunk's activations, and more would mostly wait for the interpreter.
_MOST_WORKERS = 4


@dataclass(frozen=True)
class Workers:
    """Pieces are drawn, and outcomes taken, in their order and on the caller's thread."""

    count: int = 1

    @classmethod
    def available(cls) -> Self:
        """Together they use `torch.get_num_threads()` cores."""
        # Only under OpenMP has each thread a count of its own.
        return cls(min(_MOST_WORKERS, torch.get_num_threads()) if torch.backends.openmp.is_available() else 1)

    def map(self, work: Callable[[Piece], Outcome], pieces: Iterable[Piece]) -> list[Outcome]:
        with self.streaming(work, pieces) as outcomes:
            return list(outcomes)

    @contextmanager
    def streaming(self, work: Callable[[Piece], Outcome], pieces: Iterable[Piece]) -> Iterator[Iterator[Outcome]]:
        """For outcomes that are too large to hold all at once."""
        n_threads, rest = torch.get_num_threads(), iter(pieces)
        first = list(islice(rest, min(self.count, n_threads)))
        if len(first) < 2:
            yield map(work, chain(first, rest))
            return
        pool = ThreadPoolExecutor(len(first), initializer=_use_threads, initargs=(n_threads // len(first),))
        try:
            _use_threads(1)
            yield _in_order(pool, torch.set_grad_enabled(torch.is_grad_enabled())(work), chain(first, rest), len(first))
        finally:
            pool.shutdown(cancel_futures=True)
            _use_threads(n_threads)


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # or a new thread's first operation would set its count again
    torch.set_num_threads(count)


def _in_order(
    pool: ThreadPoolExecutor, work: Callable[[Piece], Outcome], pieces: Iterable[Piece], n_workers: int
) -> Iterator[Outcome]:
    waiting = deque[Future[Outcome]]()
    for piece in pieces:
        waiting.append(pool.submit(copy_context().run, work, piece))
        # Enough are queued that one slow piece doesn't leave the other workers idle.
        if len(waiting) > 2 * n_workers:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()
