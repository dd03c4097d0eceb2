"""Where a runner puts its weights and its caches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu.backends.base import Backend
from npu.runner.kv_cache import new_zeros
from npu.weights.store import LocalStore, WeightStore


class Memory:
    """Memory that ends with this process. A keeper's outlives it, and overrides all of this.

    One runner uses it, on that runner's thread.
    """

    # Whether another incarnation may have blocks in the caches, which a warm-up must not touch.
    is_shared = False

    def weights(self, backend: Backend, part: str, need_bytes: int) -> WeightStore:
        """The store for one part of the model, such as a shard. Call it first, and only once.

        It settles `is_shared`. `need_bytes` is what the runner takes of a card if that is false.
        """
        return LocalStore()

    def beside(self, name: str) -> "Memory":
        """The memory of a further model in this worker. Call it after `weights`."""
        return Memory()

    def publish_weights(self) -> None:
        """Call it when all are in the store, and their files have been checked since."""

    def allocate(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """A tensor of the KV pool: zeros, or what a predecessor left under this name."""
        return new_zeros(name, shape, dtype, device)

    def mark_in_use(self, part: Tensor) -> None:
        """Advises that a contiguous part of a pool's tensor on the host is filling up."""

    def recall(self, name: str) -> float | None:
        """What a predecessor has measured."""
        return None

    def remember(self, name: str, value: float) -> None:
        pass
