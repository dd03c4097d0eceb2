from types import SimpleNamespace

import pytest

from supervisor.runtime.progress import LaneState, Vitals
from supervisor.tree.incarnation import Life
from supervisor.tree.spec import ActorSpec

IDLE = LaneState(1, None)


def busy(subject=""):
    return LaneState(1, 3.0, subject=subject)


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
    life = Life(ActorSpec("actor", "toys:Toy"), 0, 0)
    life.process = SimpleNamespace(vitals=lambda: Vitals(1, (busy(), *workers)))
    assert life.subject() == subject
