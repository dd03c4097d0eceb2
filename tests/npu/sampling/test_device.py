"""The device's sampler, in plain torch on the CPU, against the host's."""

import numpy as np
import pytest
import torch

from npu.backends.accelerator import Accelerator
from npu.batch import LogitsConstraints, Sampling
from npu.sampling.cpu import adjust, sample
from npu.sampling.device import DeviceSampler
from npu.sampling.sampler import SampleRequest

VOCAB = 21
LOGITS = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)).bfloat16().float()
MASK = bytes([0b10110101, 0xFF, 0b11])


@pytest.fixture
def sampler():
    return DeviceSampler(Accelerator(torch.device("cpu"), "float32", len))


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 4}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 9, "top_p": 0.8, "min_p": 0.1}],
    ids=str,
)
def test_draws_have_the_hosts_distribution(sampler, options):
    sampling, count = Sampling(temperature=0.8, seed=2**64 - 1, **options), 2000
    asks = [SampleRequest(sampling, None, None, position) for position in range(count)]
    ours = np.bincount(sampler.choose(LOGITS.repeat(count, 1), asks), minlength=VOCAB)
    theirs = np.bincount([sample(LOGITS.numpy(), sampling, i) for i in range(count)], None, VOCAB)
    assert np.abs(ours - theirs).max() < 0.05 * count
    assert not options or ((ours > 0) == (theirs > 0)).all()


def test_a_draw_does_not_depend_on_its_batch(sampler):
    kinds = [Sampling(), Sampling(1.0, seed=1), Sampling(2.0, 0.7, 2, top_k=5), Sampling(1.0, 0.0)]
    asks = [
        SampleRequest(sampling, None, None, position) for position in range(9) for sampling in kinds
    ]
    together = sampler.choose(LOGITS.repeat(len(asks), 1), asks).tolist()
    assert together == [int(sampler.choose(LOGITS[None], [ask])) for ask in asks]
    assert set(together[::4] + together[3::4]) == {int(LOGITS.argmax())}
    assert len(set(together[1::4])) > 2


def test_bias_penalties_masks_and_bans_are_the_hosts(sampler):
    rules = LogitsConstraints([1, 2, 2, 7, 7, 7, 20], generated=4, banned=[0, 9])
    penalties = {"presence_penalty": 0.5, "frequency_penalty": -0.3, "repetition_penalty": 1.7}
    asks = [
        SampleRequest(Sampling(logit_bias={2: 3.0, 20: -100.0}, **penalties), rules, MASK, 0),
        SampleRequest(Sampling(**penalties), None, None, 0),
        SampleRequest(Sampling(), LogitsConstraints([], banned=[0]), bytes([1, 0, 0]), 0),
        SampleRequest(Sampling(repetition_penalty=1e300), rules, None, 0),
    ]
    for scores, ask in zip(sampler._adjust(LOGITS.repeat(4, 1), asks), asks, strict=True):
        logits = LOGITS.numpy()
        expected = adjust(logits, ask.sampling, ask.rules, ask.mask) if ask.rules else logits
        np.testing.assert_allclose(scores.clamp(min=-1e20), expected.clip(min=-1e20), atol=1e-5)


@pytest.mark.parametrize("temperature", [1e-300, 1e300])
def test_no_temperature_draws_what_a_mask_forbids(sampler, temperature):
    asks = [
        SampleRequest(Sampling(temperature, 0.9), LogitsConstraints([]), bytes([0, 6, 0]), i)
        for i in range(20)
    ]
    assert set(sampler.choose(LOGITS.repeat(20, 1), asks).tolist()) <= {9, 10}


def test_a_token_outside_the_vocabulary_never_reaches_the_device(sampler):
    ask = SampleRequest(Sampling(logit_bias={VOCAB: 1.0}), LogitsConstraints([]), None, 0)
    with pytest.raises(IndexError, match="outside the vocabulary"):
        sampler.choose(LOGITS.repeat(2, 1), [ask, ask._replace(rules=None)])
