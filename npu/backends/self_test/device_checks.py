"""The self-test's inputs for an accelerator's operators."""

import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from npu.backends.accelerator import OPERATORS, Accelerator
from npu.backends.base import Backend
from npu.backends.self_test import delta_checks
from npu.backends.self_test.checks import Checks
from npu.backends.self_test.findings import Check
from npu.batch import Sampling, SlotState
from npu.quantization.matrices import FloatMatrix
from npu.quantization.methods import Scheme
from npu.runner.attention_metadata import AttentionMetadata, Span
from npu.sampling.sampler import Draws

_BLOCKS = 7
_LONG = 2100
_TIMED_CALLS = 10
_VOCAB_BITS = 12
_SAMPLINGS = (
    Sampling(logit_bias={7: 20.0}, presence_penalty=30.0),
    Sampling(0.7, seed=1, repetition_penalty=3.0, frequency_penalty=2.0),
    Sampling(1.5, seed=2, top_k=40, min_p=0.05),
    Sampling(1.0, seed=3),
)


class DeviceChecks(Checks):
    def plain(self, backend: Backend) -> Backend:
        plain = Accelerator(torch.device("cpu"), "float32", lambda label: None)
        plain.block_size = backend.block_size
        return plain

    def by_name(self) -> dict[str, Check]:
        """The checks of the operators that these shapes need."""
        unused = {"segment_attention"}
        if self.shapes.is_tower:
            unused = {"write_kv", "paged_attention", "keep_likeliest", "normalize_heads"}
            unused |= {"add_rms_norm", "decode_attention", "sampler"}
        kinds = {_operator(scheme) for scheme in self.shapes.schemes}
        unused |= {"weight_only", "w8a8"} - kinds
        checks = {name: getattr(self, name) for name in OPERATORS if name not in unused}
        return checks | delta_checks.by_name(self, 80)

    def rms_norm(self, backend: Accelerator) -> Tensor:
        x, weight = (self.input(backend, *s, self.shapes.hidden, seed=len(s)) for s in ([3], []))
        return self.result(backend, backend.rms_norm(x * 4, weight, 1e-6))

    def add_rms_norm(self, backend: Accelerator) -> Tensor:
        x, delta = (self.input(backend, 3, self.shapes.hidden, seed=seed) for seed in (1, 2))
        weight = self.input(backend, self.shapes.hidden)
        return self.result(backend, *backend.add_rms_norm(x, delta, weight, 1e-6))

    def swiglu(self, backend: Accelerator) -> Tensor:
        return self.result(backend, backend.swiglu(self.input(backend, 3, 2 * self.shapes.inner)))

    def weight_only(self, backend: Accelerator) -> Tensor:
        return self._products(backend, "weight_only")

    def w8a8(self, backend: Accelerator) -> Tensor:
        return self._products(backend, "w8a8")

    def rotate(self, backend: Accelerator) -> Tensor:
        heads = self.qkv(backend, 5).view(5, -1, self.shapes.head_dim)
        rotary = self.rotary(backend, 5)
        backend.rotate(heads[:, : -self.shapes.kv_heads, : rotary.shape[1]], rotary)
        return self.result(backend, heads)

    def write_kv(self, backend: Accelerator) -> Tensor:
        pages, metadata = self._pages(backend), self._metadata(backend, self._spans(backend))
        _, keys, values = self._heads(backend, len(metadata.rows))
        backend.write_kv(keys, values, pages, metadata)
        return self.result(backend, pages[..., : self.shapes.head_dim])

    def store_kv(self, backend: Accelerator) -> Tensor:
        pages, head_dim = self._pages(backend), self.shapes.head_dim
        metadata = self._metadata(backend, self._spans(backend))
        if self.shapes.is_tower:
            metadata = backend.bidirectional([5], head_dim)
        qkv = self.qkv(backend, len(metadata.rows))
        backend.store_kv(qkv, self.rotary(backend, len(qkv)), pages, metadata)
        return self.result(backend, qkv, pages[..., :head_dim])

    def paged_attention(self, backend: Accelerator) -> Tensor:
        return self._attention(backend, backend.paged_attention, decodes=(False, True))

    def decode_attention(self, backend: Accelerator) -> Tensor:
        return self._attention(backend, backend.decode_attention, decodes=(True,))

    def segment_attention(self, backend: Accelerator) -> Tensor:
        metadata = backend.bidirectional([64, 64, 12, 200], self.shapes.head_dim)
        queries, keys, values = self._heads(backend, len(metadata.rows))
        out = backend.empty(*queries.shape)
        backend.segment_attention(queries, keys, values, metadata, out)
        return self.result(backend, out)

    def keep_likeliest(self, backend: Accelerator) -> Tensor:
        """Each token is far less likely than the last, so that no rounding moves an edge."""
        vocab, results = 2048, []
        logits = -self.noise(4, vocab).argsort(dim=1, stable=True).float()
        top_p = backend.place(torch.tensor([1.0, 0.9, 0.5, 0.75]))
        for largest in (40, 1500):
            top_k = backend.place(torch.tensor([largest, vocab, 5, 3], dtype=torch.int32))
            kept = backend.keep_likeliest(backend.place(logits.clone()), top_k, top_p, largest)
            results.append(kept > -torch.inf)
        return self.result(backend, *results)

    def sampler(self, backend: Accelerator) -> Tensor:
        """Two draws under every rule. Tokens are given as bits, so that no wrong one is close."""
        vocab, slots = 1 << _VOCAB_BITS, list(range(len(_SAMPLINGS)))
        # Not rounded to the dtype: of equal logits, a device may take any.
        logits = 3 * torch.randn(len(slots), vocab, generator=torch.Generator().manual_seed(0))
        sampler, states = backend.sampler(len(slots), vocab), []
        for slot, (first, *others) in enumerate(logits.topk(3).indices.tolist()):
            states.append(SlotState(slot, (), (), _SAMPLINGS[slot], others, 1, [first], 4))
        sampler.assign(states)
        masks = {slots[-1]: b"\x85" * (vocab // 8)}
        draws = [Draws(slots, [position] * len(slots), masks) for position in (3, 4)]
        drawn = sampler.fetch([sampler.draw(backend.place(logits), each) for each in draws])()
        tokens = [each.token for each in drawn]
        tokens += backend.download(sampler.last_tokens(slots)).tolist()
        bits = [token >> bit & 1 for token in tokens for bit in range(_VOCAB_BITS)]
        return torch.tensor([*bits, *(each.logprob / _VOCAB_BITS for each in drawn)])

    def attention_seconds(self, backend: Accelerator, keys: int) -> dict[str, float]:
        """What each form of attention takes for one sequence that decodes."""
        blocks, seconds = -(-keys // backend.block_size), {}
        pages, (queries, _, _) = self._pages(backend, blocks), self._heads(backend, 1)
        metadata = self._metadata(backend, [(keys - 1, keys, range(blocks))])
        for name in ("decode_attention", "paged_attention"):
            for calls in (1, _TIMED_CALLS):  # a first call may compile
                began = time.perf_counter()
                for _ in range(calls):
                    getattr(backend, name)(queries, pages, metadata, backend.empty(*queries.shape))
                backend.pace.finish(f"the timing of {name}")
                seconds[name] = (time.perf_counter() - began) / calls
        return seconds

    def _products(self, backend: Accelerator, operator: str) -> Tensor:
        multiplier, results = getattr(backend, operator)(), [self.input(backend, 1)]
        for scheme in (each for each in self.shapes.schemes if _operator(each) == operator):
            for inputs in (self.shapes.hidden, self.shapes.inner):
                parts = [self.matrix(scheme, inputs, seed, bias=seed == 1) for seed in (1, 2)]
                if not isinstance(parts[0], FloatMatrix):
                    product = multiplier.bind(multiplier.pack(parts))
                    results += [product(self.input(backend, rows, inputs)) for rows in (1, 65)]
        return self.result(backend, *results)

    def _attention(
        self, backend: Accelerator, attention: Callable[..., Tensor], decodes: tuple[bool, ...]
    ) -> Tensor:
        """Attends over a few short sequences, and one that is longer than Ascend's fixed mask."""
        blocks = list(reversed(range(-(-_LONG // backend.block_size))))
        pages, results = self._pages(backend, len(blocks)), []
        for spans in (self._spans(backend), [(_LONG - 3, _LONG, blocks)]):
            for is_decode in decodes:
                own = [(end - 1 if is_decode else start, end, table) for start, end, table in spans]
                metadata = self._metadata(backend, own)
                queries, _, _ = self._heads(backend, len(metadata.rows))
                results.append(attention(queries, pages, metadata, backend.empty(*queries.shape)))
        return self.result(backend, *results)

    def _heads(self, backend: Accelerator, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """Queries are large, so that attention is sharp and a wrong key shows."""
        heads = self.qkv(backend, rows).view(rows, -1, self.shapes.head_dim)
        count, kv_count = self.shapes.heads, self.shapes.kv_heads
        return heads[:, :count].mul_(2), heads[:, count:-kv_count], heads[:, -kv_count:]

    def _pages(self, backend: Accelerator, blocks: int = _BLOCKS) -> Tensor:
        head_dim = self.shapes.head_dim
        shape = (2, blocks, backend.block_size, self.shapes.kv_heads, head_dim)
        pages = self.input(backend, *shape, seed=7)
        return functional.pad(pages, (0, backend.page_width(head_dim) - head_dim))

    def _spans(self, backend: Accelerator) -> list[Span]:
        """A later chunk, a first chunk and a decoding sequence."""
        size = backend.block_size
        return [(size - 3, 2 * size + 2, [5, 0, 3]), (0, 4, [6]), (size, size + 1, [2, 1])]

    def _metadata(self, backend: Accelerator, spans: list[Span]) -> AttentionMetadata:
        head_dim = self.shapes.head_dim
        return AttentionMetadata.causal(spans, backend.block_size, head_dim, backend.upload)


def _operator(scheme: Scheme) -> str:
    return "weight_only" if scheme.activations == "floats" else "w8a8"
