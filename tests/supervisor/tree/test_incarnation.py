from types import SimpleNamespace

import pytest

from supervisor.runtime.progress import SlotState, Vitals
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.spec import ActorSpec

IDLE = SlotState(1, None)


def busy(subject=""):
    return SlotState(1, 3.0, subject=subject)


@pytest.mark.parametrize(
    ("workers", "subject"),
    [
        ((busy("a"), IDLE), "a"),
        ((busy("a"), busy("a")), "a"),
        ((busy("a"), busy("b")), ""),
        ((busy("a"), busy()), ""),
        ((IDLE, IDLE), ""),
    ],
)
async def test_a_death_has_a_subject_only_if_all_work_in_hand_was_for_it(workers, subject):
    incarnation = Incarnation(ActorSpec("actor", "toys:Toy"), 0, 0)
    incarnation.process = SimpleNamespace(vitals=lambda: Vitals(1, (busy(), *workers)))
    assert incarnation.subject() == subject
