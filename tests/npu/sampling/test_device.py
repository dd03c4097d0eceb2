"""The device's sampler, in plain torch on the CPU, against the host's."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import _disable_current_modes

from npu.backends.accelerator import Accelerator
from npu.backends.reference import ReferenceBackend
from npu.batch import Sampling, SlotState
from npu.sampling.cpu import sample
from npu.sampling.race import Race
from npu.sampling.sampler import Draws
from tests.npu.launches import Launches

VOCAB = 21
LOGITS = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)).bfloat16().float()
MASK = bytes([0b10110101, 0xFF, 0b11])
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.7}
CARD = Accelerator(torch.device("cpu"), "float32", len)


def sampler_of(*samplings, backend=CARD, **state):
    sampler = backend.sampler(len(samplings), VOCAB)
    sampler.assign([SlotState(slot, [], (), each, **state) for slot, each in enumerate(samplings)])
    return sampler


def draw(sampler, slots, positions, masks=None, logits=LOGITS):
    pending = sampler.draw(logits.repeat(len(slots), 1), Draws(slots, positions, masks or {}))
    return [each.token for each in sampler.fetch([pending])()]


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 4}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 9, "top_p": 0.8, "min_p": 0.1}],
    ids=str,
)
def test_draws_have_the_hosts_distribution(options):
    sampling, count = Sampling(temperature=0.8, seed=2**64 - 1, **options), 2000
    ours = np.bincount(draw(sampler_of(sampling), [0] * count, range(count)), minlength=VOCAB)
    theirs = np.bincount([sample(LOGITS.numpy(), sampling, i) for i in range(count)], None, VOCAB)
    assert np.abs(ours - theirs).max() < 0.05 * count
    assert not options or ((ours > 0) == (theirs > 0)).all()


@pytest.mark.parametrize("varies", ["seed", "position"])
def test_the_races_give_each_token_its_share_and_neighbours_are_independent(varies):
    count, weights = 100_000, LOGITS.exp()
    keys = [np.arange(count, dtype=np.uint64), np.full(count, 7, np.uint64)]
    seeds, positions = keys if varies == "seed" else keys[::-1]
    race = Race(CARD, count, VOCAB)
    race.enter(weights.expand(count, -1))
    tokens = race.run(seeds, positions).numpy()
    pairs = np.bincount(tokens[::2] * VOCAB + tokens[1::2], minlength=VOCAB**2)
    shares = (weights / weights.sum()).numpy()
    expected = np.outer(shares, shares).ravel() * count / 2
    # Chi-squared with 440 degrees of freedom has that mean, and a deviation of 30.
    assert ((pairs - expected) ** 2 / expected).sum() < 560


def test_a_draw_depends_on_neither_its_batch_nor_its_slot():
    kinds = [Sampling(), Sampling(1.0, seed=1), Sampling(2.0, 0.7, 2, top_k=5), Sampling(1.0, 0.0)]
    slots, positions = [0, 1, 2, 3] * 9, np.arange(9).repeat(4).tolist()
    together = draw(sampler_of(*kinds), slots, positions)
    alone = [draw(sampler_of(kinds[s]), [0], [p])[0] for s, p in zip(slots, positions, strict=True)]
    assert together == alone
    assert set(together[::4] + together[3::4]) == {int(LOGITS.argmax())}
    assert len(set(together[1::4])) > 2


def test_bias_penalties_masks_and_bans_are_the_hosts_from_step_to_step():
    samplings = [
        Sampling(logit_bias={2: 3.0, 20: -100.0}, **PENALTIES),
        Sampling(frequency_penalty=0.4),
        Sampling(),
        Sampling(repetition_penalty=1e6),
        Sampling(repetition_penalty=1.3, presence_penalty=-0.2),
    ]
    best = LOGITS.topk(2).indices.tolist()
    state = {"tokens": [1, 2, 2, 7, 7, 7, 20], "generated": 4, "banned": best, "banned_until": 12}
    ours, theirs = (
        sampler_of(*samplings, backend=each, **state) for each in (CARD, ReferenceBackend(len))
    )
    slots, only_a_banned_token = [4, 3, 2, 1, 0], (1 << best[0]).to_bytes(3, "little")
    for position in range(7, 40):
        masks = {4: MASK, 2: only_a_banned_token} | ({3: None} if position % 3 == 0 else {})
        before = ours.last_tokens([1])
        for sampler in (ours, theirs):
            draw(sampler, slots, [position] * 5, masks, LOGITS.roll(position // 20))
        assert ours.last_tokens(slots).tolist() == theirs.last_tokens(slots).tolist()
        assert position % 3 or ours.last_tokens([1]) == before


def test_a_slot_forgets_the_sequence_that_had_it_before():
    sampler = sampler_of(Sampling(logit_bias={3: 50.0}, **PENALTIES), tokens=range(VOCAB))
    assert draw(sampler, [0], [21]) == [3]
    sampler.assign([SlotState(0, [], (), Sampling(repetition_penalty=100), [3])])
    assert draw(sampler, [0], [1]) == [int(LOGITS.argmax())]


@pytest.mark.parametrize("penalty", [5e-324, 1, 1e308])
@pytest.mark.parametrize("temperature", [1e-300, 1e300])
def test_no_temperature_or_penalty_draws_what_a_mask_forbids(temperature, penalty):
    sampler = sampler_of(Sampling(temperature, 0.9, repetition_penalty=penalty), tokens=[9, 10])
    masks = dict.fromkeys(range(20), bytes([0, 6, 0]))
    assert set(draw(sampler, [0] * 20, range(20), masks)) <= {9, 10}


def launches(sampling, rows, masks=False):
    samplings = [replace(sampling, seed=row) for row in range(rows)]
    sampler = sampler_of(*samplings, tokens=[1], banned=[2], banned_until=9 * masks)
    draw(sampler, range(rows), [0] * rows)  # allocates, as the warm-up does
    with Launches() as counted:
        draw(sampler, range(rows), [1] * rows, dict.fromkeys(range(rows * masks), MASK))
    return counted.count


def test_a_batch_takes_as_many_launches_as_one_row():
    everything = Sampling(0.7, 0.8, 0, 20, 0.1, logit_bias={1: 1.0}, top_logprobs=2, **PENALTIES)
    assert launches(everything, 256, masks=True) == launches(everything, 1, masks=True)
    usual = Sampling(0.7, repetition_penalty=1.05)
    assert launches(usual, 256) == launches(usual, 1) <= 50


def test_a_top_k_of_one_costs_what_a_greedy_draw_does():
    assert launches(Sampling(0.1, 0.001, top_k=1), 4) == launches(Sampling(), 4)


class Replaying(Accelerator):
    """Its graphs launch nothing that is counted. Stale ones do nothing at all."""

    is_stale = False

    def capture_fixed(self, work):
        def replay():
            with _disable_current_modes():
                work()

        return (lambda: None) if self.is_stale else replay


@pytest.mark.parametrize("is_stale", [False, True])
def test_graphs_draw_for_any_batch_and_are_kept_only_if_they_are_right(is_stale):
    card = Replaying(CARD.device, "float32", len)
    card.is_stale = is_stale
    states = [
        SlotState(slot, [], (), Sampling(2.0, seed=slot, repetition_penalty=1.5), [slot])
        for slot in range(8)
    ]
    ours, eager = card.sampler(8, VOCAB), CARD.sampler(8, VOCAB)
    assert ours.capture(8) != is_stale
    ours.assign(states)
    eager.assign(states)
    for rows, most in ((8, 8), (7, 8), (3, 40), (1, 40), (8, 8)):
        counts, tokens = [], []
        for sampler in (ours, eager):
            drawn = draw(sampler, range(rows), range(rows, 2 * rows), {0: None})
            drawn += draw(sampler, range(rows), range(rows))
            with Launches() as counted:
                drawn += draw(sampler, range(rows), range(rows))
            counts.append(counted.count)
            tokens.append(drawn + sampler.last_tokens(range(8)).tolist())
        assert tokens[0] == tokens[1]
        assert counts[0] == counts[1] if is_stale else counts[0] <= most < counts[1]


@pytest.mark.parametrize("stale", range(1, 6))
def test_the_graphs_are_dropped_if_any_one_of_them_does_nothing(stale):
    class OneIsStale(Replaying):
        captured = 0

        def capture_fixed(self, work):
            self.is_stale, self.captured = self.captured == stale, self.captured + 1
            return super().capture_fixed(work)

    assert not OneIsStale(CARD.device, "float32", len).sampler(8, VOCAB).capture(8)
