import pytest

from actors.api.errors import ApiError
from actors.api.health.quarantine import (
    BARRED_S,
    CLEAN_TOKENS,
    SUSPECT_S,
    WINDOW_TOKENS,
    Quarantine,
    Witness,
)


def die(quarantine, *contents, at=0, apart=False, now=0):
    groups = [quarantine.check(each).group if apart else "" for each in contents]
    witnesses = [Witness(c, "retry", at, group) for c, group in zip(contents, groups, strict=True)]
    return quarantine.died(witnesses, "decode-0 crashed", now)


def bar(quarantine, content):
    assert [die(quarantine, content), die(quarantine, content)] == [None, None]
    assert die(quarantine, content, apart=True).content == content


def states(quarantine):
    return [entry["state"] for entry in quarantine.entries()]


def test_a_request_runs_alone_after_two_deaths_and_its_copies_count_once():
    quarantine = Quarantine()
    die(quarantine, b"a", b"a")
    assert (quarantine.check(b"a"), quarantine.entries()) == (None, [])

    die(quarantine, b"a", b"b")
    assert quarantine.check(b"b") is None
    assert quarantine.entries() == [
        {"hash": "61", "state": "alone", "deaths": 2, "last_request_id": "retry", "cause": None}
    ]


def test_a_barred_request_is_refused_with_the_cause_until_the_quarantine_is_cleared():
    bar(quarantine := Quarantine(), b"a")
    quarantine.absolve(b"a")
    with pytest.raises(ApiError, match="decode-0 crashed") as refusal:
        quarantine.check(b"a")
    assert (refusal.value.status, refusal.value.code) == (422, "request_quarantined")
    assert states(quarantine) == ["quarantined"]

    quarantine.clear()
    assert quarantine.check(b"a") is None


def test_many_suspects_are_halved_and_kept_apart_only_around_the_point_of_the_death():
    quarantine, contents = Quarantine(), [bytes([index]) for index in range(64)]
    die(quarantine, *contents, at=10)
    die(quarantine, *contents, at=70)
    isolations = [quarantine.check(each) for each in contents]
    assert {(each.start, each.end) for each in isolations} == {(70, 70 + WINDOW_TOKENS)}
    assert [each.group == isolations[0].group for each in isolations] == [True] * 32 + [False] * 32
    assert set(states(quarantine)) == {"suspect"}


def test_no_number_of_deaths_in_shared_steps_bars_a_request():
    quarantine = Quarantine()
    assert not any(die(quarantine, b"a", b"b") for _ in range(20))


def test_suspicion_ends_after_clean_steps_past_the_furthest_death():
    quarantine = Quarantine()
    die(quarantine, b"a", at=500)
    die(quarantine, b"a", at=20)
    quarantine.progressed(b"a", 500 + CLEAN_TOKENS - 1)
    assert states(quarantine) == ["alone"]
    quarantine.progressed(b"a", 500 + CLEAN_TOKENS)
    die(quarantine, b"a")
    assert states(quarantine) == []


def test_records_expire_and_do_so_in_a_successor_too():
    bar(first := Quarantine(), b"a")
    die(first, b"b"), die(first, b"b")
    second = Quarantine(first.snapshot())
    assert (first.snapshot(), second.check(b"b")) == (None, first.check(b"b"))
    for now, expected in [
        (SUSPECT_S - 1, ["quarantined", "alone"]),
        (SUSPECT_S, ["quarantined"]),
        (BARRED_S, []),
    ]:
        second.expire(now)
        assert states(second) == expected


def test_a_flood_of_suspects_is_bounded_and_frees_no_barred_request():
    bar(quarantine := Quarantine(), b"a")
    for _ in range(2):
        die(quarantine, *(index.to_bytes(32) for index in range(10_000)), now=1)
    assert states(quarantine).count("quarantined") == 1
    assert len(quarantine.snapshot()) < 2**20
