"""An accelerator's sampler. Logits stay on the device, and a step's results cross in one copy."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn import functional

from npu.batch import LogitsConstraints, SampledToken, Sampling
from npu.runner.progress import SLICE_ROWS, Pace
from npu.sampling.sampler import SampleRequest

# Keeps every product and quotient of logits, penalties and temperatures from being NaN.
_LARGEST = 1e30


class Device(Protocol):
    """What the sampler needs of an accelerator's back end."""

    device: torch.device

    @property
    def pace(self) -> Pace: ...
    def upload(self, tensor: Tensor) -> Tensor: ...
    def download(self, tensor: Tensor) -> Tensor: ...
    def keep_likeliest(
        self, logits: Tensor, top_k: Tensor, top_p: Tensor, largest_k: int
    ) -> Tensor: ...


class Rated(NamedTuple):
    """Results on the device, in float32, which is exact for any token."""

    # A row has a token, its logprob, the likeliest tokens, and their logprobs.
    rows: Tensor
    # How many of the likeliest tokens each row is to list.
    tops: list[int]


class DeviceSampler:
    def __init__(self, backend: Device) -> None:
        self._backend = backend
        self._generator = torch.Generator(backend.device)

    def draw(self, logits: Tensor, requests: Sequence[SampleRequest]) -> list[Rated]:
        results = []
        # A sort needs several times the memory of its rows.
        for start in range(0, len(requests), SLICE_ROWS):
            self._backend.pace.mark("sampling")
            rows, some = logits[start : start + SLICE_ROWS].float(), requests[start:][:SLICE_ROWS]
            tops = [each.sampling.top_logprobs for each in some]
            results.append(_rate(rows, self.choose(rows, some), tops))
        return results

    def score(self, logits: Tensor, targets: Sequence[int], top: int) -> list[Rated]:
        tokens = self._backend.upload(torch.tensor(targets))
        return [_rate(logits.float(), tokens, [top] * len(targets))]

    def collect(self, results: Sequence[list[Rated]]) -> list[SampledToken]:
        if not (parts := [part for each in results for part in each]):
            self._backend.pace.finish("results")
            return []
        flat = [part.rows.flatten() for part in parts]
        host = self._backend.download(flat[0] if len(flat) == 1 else torch.cat(flat))
        tokens, at = [], 0
        for rows, tops in parts:
            values = host[at : (at := at + rows.numel())].view(rows.shape).tolist()
            tokens += map(_sampled_token, values, tops)
        return tokens

    def choose(self, logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
        """A token for each row of float32 `logits`, which stay as they are."""
        scores = (
            self._adjust(logits, requests) if any(request.rules for request in requests) else logits
        )
        random = {i: request for i, request in enumerate(requests) if _is_random(request.sampling)}
        if random:
            samplings = [
                random[i].sampling if i in random else Sampling(1) for i in range(len(requests))
            ]
            # A race, as on the CPU. A greedy row has no noise.
            scores = self._narrow(scores, samplings) - self._noise(scores, random).log_()
        # Over NaN a device may name any index, and one out of range would end the process.
        return scores.argmax(dim=1).clamp_(0, logits.shape[1] - 1)

    def _narrow(self, scores: Tensor, samplings: list[Sampling]) -> Tensor:
        vocab = scores.shape[1]
        columns = [
            [1 / min(max(each.temperature, 1 / _LARGEST), _LARGEST) for each in samplings],
            [math.log(min(each.min_p, 1)) if each.min_p > 0 else -math.inf for each in samplings],
            [min(max(each.top_p, 1 / _LARGEST), 1) for each in samplings],
        ]
        sharpness, least, top_p = self._backend.upload(torch.tensor(columns, dtype=torch.float32))
        scores = (scores - scores.amax(dim=1, keepdim=True)).mul_(sharpness[:, None])
        if any(each.min_p > 0 for each in samplings):
            scores.masked_fill_(scores < least[:, None], -torch.inf)
        top_k = [each.top_k if 0 < each.top_k < vocab else vocab for each in samplings]
        largest_k = max((k for k in top_k if k < vocab), default=0)
        if not largest_k and min(columns[2]) == 1:
            return scores
        counts = self._backend.upload(torch.tensor(top_k, dtype=torch.int32))
        return self._backend.keep_likeliest(scores, counts, top_p, largest_k)

    def _noise(self, like: Tensor, random: Mapping[int, SampleRequest]) -> Tensor:
        """Exponential. A row's depends on its seed and its position alone."""
        noise = torch.ones_like(like)
        for row, request in random.items():
            seed = xxhash.xxh64_intdigest(
                request.position.to_bytes(8, "little"), request.sampling.seed
            )
            self._generator.manual_seed(seed >> 1)
            noise[row].exponential_(generator=self._generator)
        return noise.clamp_(min=1 / _LARGEST)

    def _adjust(self, logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
        """The bias and then the penalties, as in vLLM. Each row's maximum stays finite."""
        vocab, scores = logits.shape[1], logits.clamp(-_LARGEST, _LARGEST)
        ruled = {
            i: (request.sampling, request.rules)
            for i, request in enumerate(requests)
            if request.rules
        }
        flat = scores.view(-1)

        biases = {row: sampling.logit_bias for row, (sampling, _) in ruled.items()}
        if entries := self._entries(biases, vocab):
            flat.index_add_(0, *entries)
        repeats = {
            row: dict.fromkeys(rules.tokens, max(sampling.repetition_penalty, 1 / _LARGEST))
            for row, (sampling, rules) in ruled.items()
            if sampling.repetition_penalty != 1
        }
        if entries := self._entries(repeats, vocab):
            index, penalty = entries
            seen = flat.index_select(0, index)
            seen = torch.where(seen > 0, seen / penalty, seen * penalty)
            flat.index_copy_(0, index, seen.clamp_(-_LARGEST, _LARGEST))
        if entries := self._entries({row: _costs(*each) for row, each in ruled.items()}, vocab):
            flat.index_add_(0, *entries)

        if masks := {i: each.mask for i, each in enumerate(requests) if each.mask is not None}:
            rows = self._backend.upload(torch.tensor(list(masks)))
            forbidden = self._forbidden(masks.values(), vocab)
            masked = scores.index_select(0, rows).masked_fill_(forbidden, -torch.inf)
            scores.index_copy_(0, rows, masked)
        bans = {row: dict.fromkeys(rules.banned, 0.0) for row, (_, rules) in ruled.items()}
        if entries := self._entries(bans, vocab):
            # On an NPU, index_fill brings each index to the host, and index_copy may work in place.
            index, values = entries
            banned = flat.clone().index_copy_(0, index, values.fill_(-torch.inf)).view_as(scores)
            scores = torch.where(banned.amax(dim=1, keepdim=True) > -torch.inf, banned, scores)
        return scores

    def _entries(
        self, rows: Mapping[int, Mapping[int, float]], vocab: int
    ) -> tuple[Tensor, Tensor] | None:
        """Values for some tokens of some rows, and their places among the flattened logits."""
        if not (rows := {row: each for row, each in rows.items() if each}):
            return None
        if not all(0 <= min(each) <= max(each) < vocab for each in rows.values()):
            raise IndexError(f"a token is outside the vocabulary of {vocab}")
        index = np.concatenate(
            [np.fromiter(each, np.int64) + i * vocab for i, each in rows.items()]
        )
        values = np.concatenate([np.fromiter(each.values(), float) for each in rows.values()])
        bounded = values.clip(-_LARGEST, _LARGEST).astype(np.float32)
        upload = self._backend.upload
        return upload(torch.from_numpy(index)), upload(torch.from_numpy(bounded))

    def _forbidden(self, masks: Iterable[bytes], vocab: int) -> Tensor:
        """The masks cross as bits, in int32 words: Ascend would unpack bytes on its slow AI CPU."""
        words = -(-vocab // 32)
        bits = bytearray((1 << np.arange(32, dtype=np.uint32)).tobytes())
        rows = (mask[: 4 * words].ljust(4 * words, b"\0") for mask in masks)
        packed = self._backend.upload(torch.frombuffer(bits + b"".join(rows), dtype=torch.int32))
        return (packed[32:].view(-1, words, 1) & packed[:32]).flatten(1)[:, :vocab] == 0


def _is_random(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and sampling.top_p > 0


def _costs(sampling: Sampling, rules: LogitsConstraints) -> dict[int, float]:
    if not rules.generated or not (sampling.frequency_penalty or sampling.presence_penalty):
        return {}
    counts = Counter(rules.tokens[-rules.generated :]).items()
    return {t: -n * sampling.frequency_penalty - sampling.presence_penalty for t, n in counts}


def _rate(logits: Tensor, tokens: Tensor, tops: list[int]) -> Rated:
    logprobs, tokens = functional.log_softmax(logits, dim=1), tokens[:, None]
    # NaN if any logit is not finite.
    own = logprobs.gather(1, tokens) + logprobs.amin(dim=1, keepdim=True) * 0
    columns = [tokens.float(), own]
    if top := min(max(tops), logits.shape[1]):
        likeliest = logprobs.topk(top, dim=1)
        columns += [likeliest.indices.float(), likeliest.values]
    return Rated(torch.cat(columns, dim=1), tops)


def _sampled_token(row: list[float], top: int) -> SampledToken:
    token, logprob, *rest = row
    if not top or math.isnan(logprob):
        return SampledToken(int(token), logprob)
    # Of equals the lowest id comes first, as in a greedy draw, whichever the device listed.
    count = len(rest) // 2
    listed = dict(zip(map(int, rest[:count]), rest[count:], strict=True)) | {int(token): logprob}
    ordered = sorted(listed.items(), key=lambda entry: (-entry[1], entry[0]))
    return SampledToken(int(token), logprob, tuple(ordered[:top]))
