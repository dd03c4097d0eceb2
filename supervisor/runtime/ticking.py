"""Shows the progress of a coroutine, step by step."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")


class Ticking(Coroutine[Any, Any, T], Generator[Any, Any, T]):
    """A coroutine that calls `tick` each time that it is resumed."""

    __slots__ = ("_coroutine", "_tick")

    def __init__(self, coroutine: Coroutine[Any, Any, T], tick: Callable[[], None]) -> None:
        self._coroutine = coroutine
        self._tick = tick

    def send(self, value: Any) -> Any:
        self._tick()
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        self._tick()
        try:
            return self._coroutine.throw(*error)
        finally:
            del error  # its traceback holds this frame

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, T]:
        return self
