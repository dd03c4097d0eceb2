"""The stand-in card's times, against sums that can be done by hand."""

from pytest import approx

from bench.real_size.card import COLLECTIVE_S, LAUNCH_S, Card
from bench.real_size.shared import RingPeers


def run(card, now, seconds):
    card.launch(now)
    card.run(seconds)


def test_a_card_that_is_fed_in_time_never_idles_and_one_that_is_not_does():
    card = Card()
    run(card, 0, 1)
    run(card, 0.5, 1)
    assert card.time_of(card.mark()) == approx(LAUNCH_S + 2)
    run(card, 5, 1)
    assert (card.time_of(card.mark()), card.mark().busy_s) == approx((LAUNCH_S + 6, 3))


def test_short_operators_are_bound_by_the_launch_queue():
    card = Card()
    for _ in range(1000):
        run(card, 0, 1e-6)
    assert card.time_of(card.mark()) == approx(1000 * LAUNCH_S + 1e-6)


def test_a_collective_waits_for_the_last_rank_and_that_wait_is_not_work(tmp_path):
    cards = [Card(), Card()]
    for rank, card in enumerate(cards):
        card.peers = RingPeers(tmp_path, "decode", rank, 2)
        run(card, 3 * rank, 1)
        card.run_collective()
    early = cards[0].mark()
    assert cards[0].time_of(early) == approx(3 + LAUNCH_S + 1 + COLLECTIVE_S)
    assert early.busy_s == approx(1 + COLLECTIVE_S)
