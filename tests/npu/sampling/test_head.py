"""Bias, penalties, masks and filters, against transformers' logits processors."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import generation as hf

from npu.backends.reference import ReferenceBackend
from npu.batch import Batch, Chunk, LogitsConstraints, Sampling, SlotState
from npu.distributed.ranks import ALONE
from npu.sampling.cpu import Slot, adjust
from npu.sampling.head import Head

VOCAB = 203


def random_logits(seed=0):
    return np.random.default_rng(seed).normal(0, 2, VOCAB).astype(np.float32)


def mask_of(*tokens):
    return np.packbits(np.isin(np.arange(VOCAB + 32), tokens), bitorder="little").tobytes()


class Identity:
    outputs = VOCAB

    def __call__(self, hidden, out):
        return hidden


class Lenient(ReferenceBackend):
    """It lets a logit of -inf pass, as a back end does not."""

    def greedy(self, logits):
        return [(int(row.argmax()), float(row.log_softmax(0).max())) for row in logits]


def drawn(logits, sampling, rules=None, position=0):
    head = Head(Identity(), Lenient(len), ALONE, [VOCAB], slots=1)
    head.begin(batch := Batch.of([Chunk([], position, [], sampling, rules=rules)]))
    [tokens] = head.launch(torch.from_numpy(logits)[None], batch)()
    return tokens[0] if tokens else None


def slot_of(sampling, tokens, generated):
    return Slot(SlotState(0, [], (), sampling, tokens, generated))


def processed(logits, tokens, *processors):
    scores = torch.from_numpy(logits.copy())[None]
    return hf.LogitsProcessorList(processors)(torch.tensor([tokens]), scores)[0]


@pytest.mark.parametrize("repetition", [0.5, 1.0, 1.7])
def test_the_bias_comes_first_and_only_the_repetition_penalty_counts_the_prompt(repetition):
    logits, prompt, output = random_logits(), [1, 2, 3, 3, 4, 5], [5, 6, 6, 6, 7, 8]
    bias = {3: 9.0, 6: -9.0, 100: 1.5}
    expected = processed(
        logits,
        prompt + output,
        hf.SequenceBiasLogitsProcessor({(token,): value for token, value in bias.items()}),
        hf.RepetitionPenaltyLogitsProcessor(repetition),
    )
    for token, count in Counter(output).items():  # OpenAI's formula, which transformers lacks
        expected[token] -= count * 0.3 - 1.1
    sampling = Sampling(
        frequency_penalty=0.3, presence_penalty=-1.1, repetition_penalty=repetition, logit_bias=bias
    )
    slot = slot_of(sampling, prompt + output[:2], 2)
    for token in output[2:]:
        slot.append(token)
    scores = adjust(logits, slot, None, ())
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    np.testing.assert_array_equal(logits, random_logits())


def test_before_any_output_there_is_nothing_to_count():
    sampling = Sampling(frequency_penalty=2, presence_penalty=2)
    scores = adjust(random_logits(), slot_of(sampling, [1, 2, 3], 0), None, ())
    np.testing.assert_array_equal(scores, random_logits())


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("top_k", "min_p", "top_p"), [(5, 0, 1), (0, 0.3, 1), (12, 0.1, 0.7), (1, 0, 1), (150, 1, 1)]
)
def test_draws_follow_the_distribution_that_the_filters_leave(top_k, min_p, top_p, masked):
    logits, allowed = random_logits(1), range(0, VOCAB, 2 if masked else 1)
    expected = processed(
        logits,
        [0],
        hf.SuppressTokensLogitsProcessor([t for t in range(VOCAB) if t not in allowed]),
        hf.TemperatureLogitsWarper(1.3),
        hf.MinPLogitsWarper(min_p),
        hf.TopKLogitsWarper(top_k or VOCAB),
        hf.TopPLogitsWarper(top_p),
    ).softmax(0)
    sampling, mask = Sampling(1.3, top_p, seed=7, top_k=top_k, min_p=min_p), mask_of(*allowed)
    rules = LogitsConstraints([0], mask=lambda: mask) if masked else None
    tokens = [drawn(logits, sampling, rules, position).token for position in range(1500)]
    shares = np.bincount(tokens, minlength=VOCAB) / len(tokens)
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.04)


def test_log_probabilities_are_the_models_own_whatever_steered_the_draw():
    logits = random_logits()
    expected = torch.from_numpy(logits).log_softmax(0)
    sampling = Sampling(0.2, logit_bias={9: 100}, repetition_penalty=2, top_logprobs=4)
    result = drawn(
        logits,
        sampling,
        LogitsConstraints([9, int(logits.argmax())], 2, mask=lambda: mask_of(8, 9)),
    )
    assert (result.token, result.logprob) == (9, pytest.approx(float(expected[9]), abs=1e-5))
    values, tokens = expected.topk(4)
    assert [token for token, _ in result.top] == tokens.tolist()
    assert [value for _, value in result.top] == pytest.approx(values.tolist(), abs=1e-5)


def test_among_equal_logits_the_greedy_token_heads_the_list():
    result = drawn(np.zeros(VOCAB, np.float32), Sampling(top_logprobs=3))
    assert [token for token, _ in result.top] == [result.token, 1, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-40, 1, 2])
@pytest.mark.parametrize("repetition", [5e-324, 1, 1e308])
@pytest.mark.parametrize("logit", [-np.inf, -3, 0, 3])
def test_no_bias_penalty_or_ban_takes_the_last_token_that_a_mask_allows(
    temperature, repetition, logit
):
    logits = random_logits()
    logits[7] = logit
    sampling = Sampling(
        temperature,
        0.5,
        top_k=3,
        min_p=1,
        repetition_penalty=repetition,
        logit_bias={8: 100, 7: -1},
    )
    result = drawn(
        logits, sampling, LogitsConstraints([7, 8], 2, banned=[7], mask=lambda: mask_of(7))
    )
    assert result.token == 7
    assert not math.isnan(result.logprob)


def test_a_banned_token_loses_to_any_other():
    rules = LogitsConstraints([0], banned=[7], mask=lambda: mask_of(7, 8))
    assert drawn(random_logits(), Sampling(logit_bias={7: 100, 8: -100}), rules).token == 8


def test_nothing_is_drawn_while_the_mask_is_not_ready():
    assert drawn(random_logits(), Sampling(), LogitsConstraints([0], mask=lambda: None)) is None


def test_a_mask_does_not_hide_nan_logits():
    logits = random_logits()
    logits[3] = np.nan
    result = drawn(
        logits, Sampling(1, top_logprobs=2), LogitsConstraints([0], mask=lambda: mask_of(7))
    )
    assert math.isnan(result.logprob)
