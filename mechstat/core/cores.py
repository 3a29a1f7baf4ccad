"""Independent pieces of work, side by side on the CPU's cores.

Our tensors are so small that torch gains little by sharing each operation out among its threads. Whole chunks share
out well, since torch releases the interpreter's lock while it computes.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from itertools import islice
from typing import Self, TypeVar

import torch

Piece = TypeVar("Piece")
Outcome = TypeVar("Outcome")

# Each holds a chunk's activations, and more would mostly wait for the interpreter.
_MOST_WORKERS = 4
# With fewer pieces for each worker in a round, they would often wait for the slowest.
_PIECES_EACH = 4


@dataclass(frozen=True)
class Workers:
    """Outcomes come in the order of the pieces.

    The caller's own code, such as a sampler that draws the pieces, never runs while the workers do. It might hook the
    model that they are running.
    """

    count: int = 1

    @classmethod
    def available(cls) -> Self:
        """Together they use no more than `torch.get_num_threads()` cores."""
        # Only under OpenMP has each thread a count of its own.
        return cls(min(_MOST_WORKERS, torch.get_num_threads()) if torch.backends.openmp.is_available() else 1)

    def map(self, work: Callable[[Piece], Outcome], pieces: Iterable[Piece]) -> list[Outcome]:
        if self.count == 1:
            return [work(piece) for piece in pieces]  # drawn one by one, so that a sample's bar follows the work
        pieces, n_threads = list(pieces), torch.get_num_threads()
        count = min(self.count, n_threads, len(pieces))
        if count < 2:
            return Workers().map(work, pieces)
        work = torch.set_grad_enabled(torch.is_grad_enabled())(work)
        pool = ThreadPoolExecutor(count, initializer=_use_threads, initargs=(n_threads // count,))
        try:
            futures = [pool.submit(copy_context().run, work, piece) for piece in pieces]
            return [future.result() for future in futures]
        finally:
            pool.shutdown(cancel_futures=True)
            # The workers' count has also become that of any thread that starts later.
            torch.set_num_threads(n_threads)

    def stream(self, work: Callable[[Piece], Outcome], pieces: Iterable[Piece]) -> Iterator[Outcome]:
        """In rounds, for pieces or outcomes that are too large to hold all at once."""
        rest, in_a_round = iter(pieces), 1 if self.count == 1 else _PIECES_EACH * self.count
        while some := list(islice(rest, in_a_round)):
            yield from self.map(work, some)


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # or a new thread's first operation would set its count again
    torch.set_num_threads(count)
