"""Which part of the language model each tensor-parallel rank holds. Free of torch."""

from dataclasses import dataclass
from typing import Self

from npu.config.spec import ModelError, ModelSpec


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int
    size: int
    heads: range
    # With fewer KV heads than ranks, several ranks hold the same one.
    kv_heads: range
    # This rank's part of the MLP's width: whole quantization groups, so the ranks' shares may
    # differ.
    intermediate: range
    # No rank has more than rank 0, so the others pad their logits to its length to gather them.
    vocab: range
    # The inputs of a projection that must stay together, because they are quantized together.
    unit: int

    @classmethod
    def of(cls, spec: ModelSpec, rank: int = 0, size: int = 1) -> Self:
        """Raises ModelError for a size that does not work, with those that do."""
        if not 0 <= rank < size:
            raise ValueError(f"there is no rank {rank} among {size}")
        if obstacle := _obstacle(spec, size):
            sizes = ", ".join(map(str, workable_sizes(spec)))
            raise ModelError(f"tensor parallel {size} {obstacle}; sizes that work: {sizes}")
        text = spec.text
        first_kv_head = rank * text.kv_heads // size
        return cls(
            rank,
            size,
            heads=_share(text.heads, rank, size),
            kv_heads=range(first_kv_head, first_kv_head + max(text.kv_heads // size, 1)),
            intermediate=_share(text.intermediate, rank, size, spec.quantized_unit),
            vocab=_share(text.vocab, rank, size),
            unit=spec.quantized_unit,
        )

    def share(self, total: int, unit: int = 1) -> range:
        """This rank's part of `total` things, which are dealt out `unit` at a time."""
        return _share(total, self.rank, self.size, unit)


def workable_sizes(spec: ModelSpec) -> list[int]:
    return [size for size in range(1, spec.text.heads + 1) if not _obstacle(spec, size)]


def _obstacle(spec: ModelSpec, size: int) -> str | None:
    parts = dict.fromkeys(spec.text.parts)
    obstacles = (part.obstacle(spec.text, size, spec.quantized_unit) for part in parts)
    return next(filter(None, obstacles), None)


def _share(total: int, rank: int, size: int, unit: int = 1) -> range:
    """A rank's share in whole units, split evenly, with the spare ones on the first ranks."""
    each, spare = divmod(-(-total // unit), size)
    start, stop = (unit * (r * each + min(r, spare)) for r in (rank, rank + 1))
    return range(start, min(stop, total))
