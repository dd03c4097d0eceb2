"""Which back end runs."""

from collections.abc import Callable

from npu.backends.base import Backend
from npu.backends.reference import ReferenceBackend
from npu.spec import DType


def choose_backend(name: str, dtype: DType, tick: Callable[[str], None]) -> Backend:
    return ReferenceBackend(tick)
