"""Work at load whose result must not depend on the number of threads.

torch may divide a sum among its threads, and a last bit can decide how a weight is rounded. Workers
with different numbers of cores would then hold different models.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MOST_THREADS = 8  # more would mostly wait for the GIL, and each holds an item


@contextmanager
def single_threaded() -> Iterator[int]:
    """Keeps each of torch's operations on one thread. Gives the number that there were."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)


def repeatable_map(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    tick: Callable[[], None] = lambda: None,
    threads: int | None = None,
) -> list[_Result]:
    """Gives each item to one thread. The caller takes the items as they are needed, and ticks."""
    results: list[_Result] = []
    pending: deque[Future[_Result]] = deque()
    with single_threaded() as own:
        count = min(threads or own, _MOST_THREADS)
        with ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > count:
                    results.append(pending.popleft().result())
                    tick()
            for future in pending:
                results.append(future.result())
                tick()
    return results
