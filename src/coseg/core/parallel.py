"""Process images in parallel, one per thread. Standard library only, for the launcher."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def count_usable_cores() -> int:
    """Return the number of logical CPUs that this process may use."""
    return os.process_cpu_count() or 1


def parallel_map[Result](
    function: Callable[[str], Result], keys: Iterable[str], thread_count: int
) -> Iterator[tuple[str, Result]]:
    """Apply `function` to `keys` on `thread_count` threads, and yield (key, result) in input order.

    At most 2 × `thread_count` + 1 calls are pending, which bounds the memory that their results use.
    """
    with ThreadPoolExecutor(thread_count) as executor:
        pending: deque[Future[tuple[str, Result]]] = deque()
        for key in keys:
            pending.append(executor.submit(lambda key: (key, function(key)), key))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
