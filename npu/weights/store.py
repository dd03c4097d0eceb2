"""Where a worker's weights are held, and how they are named before they are read.

Every weight tensor that a worker holds comes from one WeightStore. A model only says how each
could be made. So a worker whose store already has them reads no weights and repacks nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

Tensors = dict[str, Tensor]


class WeightStore(ABC):
    """The weights of one model on one device. A key does not name the model."""

    @abstractmethod
    def get(self, key: str, make: Callable[[], Tensors]) -> Tensors:
        """The tensors under `key`, which nothing may write to. Only a miss calls `make`.

        `make` gives contiguous tensors on the device. One may be a view of a mapped file, or a
        tensor that the store already holds, as a tied head is the embedding table.
        """

    @abstractmethod
    def __iter__(self) -> Iterator[tuple[str, Tensors]]:
        """Each key with its tensors."""


class LocalStore(WeightStore):
    """Holds the tensors as they were made, for as long as this process lives."""

    def __init__(self) -> None:
        self._held: dict[str, Tensors] = {}

    def get(self, key: str, make: Callable[[], Tensors]) -> Tensors:
        if key not in self._held:
            self._held[key] = make()
        return self._held[key]

    def __iter__(self) -> Iterator[tuple[str, Tensors]]:
        return iter(self._held.items())


@dataclass(frozen=True, slots=True)
class Lazy:
    """A tensor on the host that is not read yet. Within a model, equal keys mean equal tensors."""

    key: str
    read: Callable[[], Tensor]

    def map(self, label: str, function: Callable[[Tensor], Tensor]) -> "Lazy":
        """`label` says what `function` does, and becomes part of the key."""
        return Lazy.join(label, function, self)

    @staticmethod
    def join(label: str, function: Callable[..., Tensor], *parts: "Lazy") -> "Lazy":
        key = f"{label}({', '.join(part.key for part in parts)})"
        return Lazy(key, lambda: function(*(part.read() for part in parts)))
