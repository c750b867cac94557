"""The one place where the processes of a run agree, on values and on failures alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, distributed

Value = TypeVar("Value")


class Processes:
    """Those that train one model. Each must make the same calls of this class, in the same order.

    Work that may fail in one process alone runs under `locally`. The failure is then raised in
    all of them at their next exchange, so that none is left waiting for another.
    """

    def __init__(self, rank: int = 0, count: int = 1) -> None:
        self.rank, self.count = rank, count
        self._failure: Exception | None = None

    @contextmanager
    def locally(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.count == 1:
                raise
            self._failure = self._failure or error

    def gather(self, value: Value) -> list[Value]:
        """The value of each process, in order of rank."""
        if self.count == 1:
            return [value]
        failure, self._failure = self._failure, None
        pairs: list[Any] = [None] * self.count
        distributed.all_gather_object(pairs, (value, None if failure is None else str(failure)))
        if failure is not None:
            raise failure
        for rank, (_, message) in enumerate(pairs):
            if message is not None:
                raise ValueError(f"In process {rank}: {message}")
        return [value for value, _ in pairs]

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def first(self, work: Callable[[], Value]) -> Value:
        """What this gives in the first process. The others' buffers and rounding may differ."""
        value: Any = None
        with self.locally():
            value = work() if self.rank == 0 else None
        return self.gather(value)[0]

    def mean(self, values: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(values)
        return values / self.count
