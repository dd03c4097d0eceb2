import pytest

from actors.api.errors import ApiError
from actors.api.health.quarantine import Quarantine
from tests.seeded import seeded


def test_a_request_runs_alone_after_two_deaths_and_its_copies_count_once():
    quarantine = Quarantine()
    quarantine.witnessed([(b"a", "first"), (b"a", "copy")])
    assert (quarantine.check(b"a"), quarantine.entries()) == (False, [])

    quarantine.witnessed([(b"a", "retry"), (b"b", "mate")])
    assert (quarantine.check(b"a"), quarantine.check(b"b")) == (True, False)
    assert quarantine.entries() == [
        {"hash": "61", "state": "alone", "deaths": 2, "last_request_id": "retry", "cause": None}
    ]


def test_a_convicted_request_is_refused_with_the_cause_until_the_quarantine_is_cleared():
    quarantine = Quarantine()
    quarantine.convict(b"a", "decode-0 crashed")
    with pytest.raises(ApiError, match="decode-0 crashed") as refusal:
        quarantine.check(b"a")
    assert (refusal.value.status, refusal.value.code) == (422, "request_quarantined")
    assert [entry["state"] for entry in quarantine.entries()] == ["quarantined"]

    quarantine.clear()
    assert quarantine.check(b"a") is False


def test_only_the_latest_witnesses_are_remembered(monkeypatch):
    monkeypatch.setattr("actors.api.health.quarantine._REMEMBERED", 2)
    quarantine = Quarantine()
    for content in (b"a", b"b", b"b", b"a", b"c"):
        quarantine.witnessed([(content, "")])
    assert (quarantine.check(b"a"), quarantine.check(b"b")) == (True, False)


@seeded(50)
def test_a_deadly_request_causes_three_deaths_and_its_batch_mates_are_all_served(random):
    quarantine, deaths, outcomes = Quarantine(), 0, {}
    clients = [b"deadly", *(bytes([index]) for index in range(8))]
    while retrying := [content for content in clients if content not in outcomes]:
        alone, shared = [], []
        for content in random.sample(retrying, random.randint(1, len(retrying))):
            try:
                (alone if quarantine.check(content) else shared).append(content)
            except ApiError:
                outcomes[content] = "refused"
        for batch in [shared, *([content] for content in alone)]:
            if b"deadly" in batch:
                deaths += 1
                assert deaths <= 3
                quarantine.witnessed((content, "") for content in shared + alone)
                if b"deadly" in alone:
                    quarantine.convict(b"deadly", "it crashed")
                break
            for content in batch:
                quarantine.absolve(content)
                outcomes[content] = "served"
            shared, alone = ([c for c in each if c not in batch] for each in (shared, alone))

    assert outcomes == {**dict.fromkeys(clients, "served"), b"deadly": "refused"}
    assert (deaths, len(quarantine.entries())) == (3, 1)
