"""The lookup, and the estimates by which a draft's length is chosen."""

import random

import pytest

from actors.engine_core.speculation import ngram
from actors.engine_core.speculation.estimates import Acceptance, Costs
from actors.engine_core.speculation.guesses import Guesses


def guessed(tokens, most=4, shortest=2):
    guesses = Guesses(Acceptance(ngram.prior, 100))
    ngram.NgramLookup(shortest).guess(tokens, guesses, most, 0)
    return guesses.tokens


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 6]),
        # The longer match wins over the later one, and the later one among equals.
        ([9, 1, 2, 3, 3, 3, 3, 1, 2, 4, 9, 1, 2], [3, 3, 3, 3]),
        ([1, 2, 3, 1, 2, 4, 5, 6, 1, 2], [4, 5, 6, 1]),
        ([7, 1, 2, 1, 2], [1, 2, 1, 2]),
        ([5, 5, 5], [5, 5, 5, 5]),
        ([0xD800, 248_000, 0, 8, 0xD800, 248_000], [0, 8, 0xD800, 248_000]),
        ([1, 2, 3, 2], []),
        ([1, 2], []),
        ([1], []),
    ],
)
def test_the_lookup_goes_on_after_the_longest_match(tokens, expected):
    assert guessed(tokens) == expected


def test_the_shortest_match_can_be_set():
    assert guessed([1, 2, 3, 2], shortest=1) == [3, 2, 3, 2]
    assert guessed([1, 2, 3, 1, 2], shortest=3) == []
    assert guessed([*range(30), *range(20)], shortest=20) == [20, 21, 22, 23]


def test_drafts_grow_where_guesses_come_true_and_end_where_they_do_not():
    engine = Acceptance(ngram.prior, 512)

    def lengths(tokens, start):
        guesses, lookup = Guesses(engine), ngram.NgramLookup(2)
        for end in range(start, len(tokens)):
            guesses.restart(tokens[:end])
            lookup.guess(tokens[:end], guesses, 15, 0.3)
            yield sum(chance > 0.3 for chance in guesses.chances)

    quoted = list(lengths([*range(100), *range(80)], 102))
    assert quoted[0] == 1
    assert quoted[-20:] == [15] * 20
    noise = random.Random(0).choices(range(12), k=600)
    assert sum(list(lengths(noise, 100))[-200:]) < 10


def prices_after(seconds_for, rows, stall_s=0.0):
    costs, rng = Costs(), random.Random(0)
    for step in range(200):
        count = rng.choice(rows)
        stall = stall_s * (step % 50 == 25)
        costs.observe(count, seconds_for(count) * rng.uniform(0.95, 1.05) + stall, min(rows) + 1)
    return costs.prices()


def test_a_row_costs_what_the_device_takes_for_it():
    bound_by_memory = prices_after(lambda rows: 0.05 + 0.0005 * rows, range(1, 9))
    assert bound_by_memory.row < 0.15
    assert prices_after(lambda rows: 0.05 + 0.0005 * rows, range(1, 9), stall_s=2).row < 0.15
    bound_by_arithmetic = prices_after(lambda rows: 0.005 + 0.01 * rows, range(12, 18))
    assert 0.7 < bound_by_arithmetic.row < 0.9
