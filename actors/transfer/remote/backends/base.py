"""What Vigil asks of an outside store."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from conf.schema import TransferConf


class StoreFault(Exception):
    """The message is the store's own reason, on one line."""

    def __init__(self, reason: str, *, spent: bool = False) -> None:
        """`spent` means that this client must not be used again."""
        super().__init__(reason)
        self.spent = spent


class Backend(Protocol):
    """Every method may raise StoreFault, and should within `timeout_s`.

    They block, and may hold the GIL or overrun, so they are called only in an auxiliary process.
    """

    def __init__(self, conf: TransferConf, timeout_s: float) -> None:
        """Connects."""

    def put(self, segments: Mapping[str, memoryview], expiry_s: int) -> None:
        """It should not wait for the answer to one segment before it sends the next."""

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        """None for each that the store does not have."""

    def delete(self, names: Sequence[str]) -> None:
        """A name that is not there is no error."""
