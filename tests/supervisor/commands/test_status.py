import msgspec
import pytest

from supervisor.admin.entries import ActorEntry
from supervisor.commands.status import table


@pytest.mark.parametrize(
    ("symptom", "word"),
    [(None, "ready"), ("silent", "stuck"), ("stalled", "stuck"), ("waiting", "waiting")],
)
def test_an_actors_state_is_the_status_pages_word(symptom, word):
    entry = ActorEntry("decode-0", "engine_core", "decode", "decodes", "ready", "a", ("cpu",))
    row = table([msgspec.to_builtins(entry) | {"symptom": symptom}]).splitlines()[1]
    assert row.split()[:2] == ["decode-0", word]
