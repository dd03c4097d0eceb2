import asyncio

import pytest

from bench.load import LoadError
from bench.speed import turns
from bench.speed.beside_peers import Row, table
from bench.speed.turns import Comparison, Reading, take_turns


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(turns, "SETTLE_S", 0)
    monkeypatch.setattr(turns, "PATIENCE_S", 0.01)


def sides(log, tokens=128, **figures):
    def side(name, figure):
        async def turn(chats):
            log.append((name, chats))
            if figure is None:
                await asyncio.Future()
            return Reading(figure, 128 if name == "ours" else tokens)

        return turn

    return {name: side(name, figure) for name, figure in figures.items()}


async def test_we_and_the_peers_that_contend_take_turns_on_the_same_new_prompts():
    log = []
    all = sides(log, ours=8, slow=1, fast=4, close=3.5)
    result = await take_turns(all, lambda: [object()], 2, more_is_better=True)
    assert result.figures == {"ours": [8, 8], "slow": [1], "fast": [4, 4], "close": [3.5, 3.5]}
    assert "| 1.00 (10%, one round) | 4.00 (40%) |" in table([Row("work", result, 1.5, 10)])
    names, chats = zip(*log, strict=True)
    assert names == ("ours", "slow", "fast", "close", "fast", "close", "ours")
    assert chats[0] == chats[3] != chats[4] == chats[6]


async def test_a_peer_that_takes_far_longer_than_another_is_given_up():
    all = sides([], ours=1, quick=2, endless=None)
    result = await take_turns(all, list, 2, more_is_better=False)
    assert result.ratios == [2, 2]
    assert "| too slow |" in table([Row("work", result, 1.3, None)])


async def test_a_side_that_does_other_work_voids_the_comparison():
    with pytest.raises(LoadError, match="equal prompts"):
        await take_turns(sides([], tokens=192, ours=1, peer=2), list, 1, more_is_better=False)


def test_the_ratio_is_to_the_better_peer_of_each_round_and_the_share_is_of_the_limit():
    speeds = Comparison({"ours": [10, 20, 90], "a": [10, 4, 20], "b": [5, 2, 30]}, True)
    waits = Comparison({"ours": [2], "b": [2.5]}, False)
    assert table([Row("speed", speeds, 1.5, 40), Row("wait", waits, 1.3, 1)]).splitlines()[2:] == [
        "| speed | 20.0 (50%) | 10.0 (25%) | 5.00 (12%) | 40.0 | **3.00** | 1.00 to 5.00 "
        "| 1.5, met |",
        "| wait | 2.00 (50%) |  | 2.50 (40%) | 1.00 | **1.25** | 1.25 to 1.25 | 1.3, missed |",
    ]
