from types import SimpleNamespace

import torch

from npu.distributed.arrivals import Arrivals


def test_a_card_is_as_far_as_its_completed_events_however_far_the_host_has_launched(monkeypatch):
    recorded, completed = [], set()

    class Event:
        def record(self):
            recorded.append(self)

        def query(self):
            return self in completed

    monkeypatch.setattr(torch, "empty", lambda *shape, dtype, pin_memory: torch.zeros(shape))
    monkeypatch.setattr(torch.cpu, "Event", Event)
    arrivals = Arrivals(SimpleNamespace(device=torch.device("cpu")))
    for number in range(1, 9):
        arrivals.before_collective(number)
    assert arrivals.latest() == 0
    completed.update(recorded[:5])
    assert arrivals.latest() == 5

    for number in range(9, 5000):
        arrivals.before_collective(number)
        completed.update(recorded[-10:])
        completed.update(recorded[:9])
    assert len(arrivals._events) < 300 and arrivals.latest() == 4999
