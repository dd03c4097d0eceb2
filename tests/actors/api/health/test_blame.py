"""Deaths, from the supervisor's verdict to the real scheduler's steps, under clients that retry."""

import signal
from collections import Counter
from types import SimpleNamespace

import pytest

from actors.api.errors import ApiError
from actors.api.health.blame import Blame
from actors.api.lifecycle.attempt import Attempt, Replica
from actors.api.lifecycle.request_state import RequestState
from actors.engine_core.scheduler import Limits, Scheduler
from npu.platform.errors import classify
from supervisor.ipc.messages import Down, Identity, SaveState
from supervisor.process.local_process import _explain
from tests.actors.engine_core.simulation import request
from tests.seeded import seeded

DECODE = Identity("decode-0", 0)
MEMORY_FAULT = classify(RuntimeError("CUDA error: uncorrectable ECC error"), "cuda:0")


def killed_by(number):
    ending = _explain(-number, "")
    return "crashed", ending.detail, ending.external


SEGFAULT = killed_by(signal.SIGSEGV)


class Server:
    """Each client sends its request again after a death, until it is served or refused."""

    def __init__(self, clients, output, *, resumes=False):
        self.told = []
        self.blame = Blame(SimpleNamespace(saved_state=b"", tell_supervisor=self.told.append))
        self.outcomes, self.deaths, self.steps = {}, 0, 0
        self._output, self._resumes = output, resumes
        self._generated = dict.fromkeys(range(clients), 0)
        self._restart()

    def step(self, kills=lambda client, generated: False, death=SEGFAULT):
        for sequence in self._scheduler.admit():
            self._scheduler.begin_prompt(sequence)
        step = self._scheduler.plan()
        self.steps += 1
        attempts = [self._replica.attempts[each.request.id] for each, _ in step.batch]
        for attempt in attempts:
            attempt.running_at.add(self._replica)
        # How far into its output each chunk's last token lies.
        reached = [
            (each.request.arrival, each.generated + count - each.left) for each, count in step.batch
        ]
        if any(kills(client, max(0, generated)) for client, generated in reached):
            subject = attempts[0].id if len(attempts) == 1 else step.group
            reason, detail, external = death
            down = Down(DECODE, "decode", reason, detail, subject, external=external)
            self.blame.died(self._replica, down)
            self.deaths += 1
            self._restart()
            return
        for (sequence, count), attempt in zip(step.batch, attempts, strict=True):
            state = attempt.request
            self._scheduler.advance(sequence, count)
            if not sequence.left:
                state.generated = self._generated[state.arrival] = state.generated + 1
                if self._scheduler.drew(sequence, 2):
                    self._scheduler.remove(sequence)
                    self.blame.quarantine.absolve(state.content_hash)
                    self.outcomes[state.arrival] = "served"
                    del self._replica.attempts[attempt.id]

    def die_after(self, steps, death=SEGFAULT):
        for _ in range(steps):
            self.step()
        self.step(lambda *_: True, death)

    def finish(self, kills=lambda client, generated: False):
        while len(self.outcomes) < len(self._generated):
            assert self.steps < 5000
            self.step(kills)

    def _restart(self):
        self._scheduler = Scheduler(Limits(8192, 16, 512, 256), decodes=True)
        self._replica = Replica(DECODE, "decode", link=None)
        for client in sorted(self._generated.keys() - self.outcomes.keys()):
            state = RequestState(str(client), client, 0.0, set())
            attempt = Attempt(state)
            state.content_hash, attempt.id = client.to_bytes(2), f"{client}."
            state.generated = done = self._generated[client] * self._resumes
            try:
                state.isolation = self.blame.quarantine.check(state.content_hash)
            except ApiError:
                self.outcomes[client] = "refused"
                continue
            self._replica.attempts[attempt.id] = attempt
            fields = {"generated": done, "isolation": state.isolation}
            self._scheduler.add(
                request(client, [3] * (2 + done), output=self._output - done, **fields)
            )


@pytest.mark.parametrize(
    "death",
    [
        *map(killed_by, (signal.SIGKILL, signal.SIGQUIT, 40)),
        ("silent", "no heartbeat for 2.0 s; the process is stopped", True),
        ("stalled", "lost 3 requests within 60 s", True),
        ("unreachable", "its host is lost", False),
        ("crashed", f"DeviceFault: {MEMORY_FAULT}", False),
        ("crashed", "Unsound: its steps keep failing, and so did a trial: RuntimeError()", False),
    ],
    ids=lambda death: death[1][:20],
)
@pytest.mark.parametrize("clients", [1, 8])
def test_a_death_that_no_request_can_have_caused_counts_against_none(death, clients):
    server = Server(clients, 20)
    for _ in range(6):
        server.die_after(5, death)
    assert server.told == []
    server.finish()
    assert set(server.outcomes.values()) == {"served"}


@pytest.mark.parametrize("clients", [64, 256])
@pytest.mark.parametrize("resumes", [False, True])
def test_two_crashes_cost_innocent_streams_less_than_a_fifth_of_their_throughput(clients, resumes):
    def steps_to_finish(death):
        server = Server(clients, 128, resumes=resumes)
        server.die_after(10, death), server.die_after(20, death)
        server.steps = 0
        server.finish()
        return server.steps

    assert 0.8 * steps_to_finish(SEGFAULT) <= steps_to_finish(("unreachable", "no suspects", False))


@pytest.mark.parametrize(("clients", "most_deaths"), [(1, 3), (2, 3), (9, 4), (256, 5)])
@pytest.mark.parametrize("point", [0, 13], ids=["in-its-prompt", "in-its-output"])
@pytest.mark.parametrize("resumes", [False, True])
def test_a_deadly_request_is_barred_after_a_few_deaths_and_all_others_are_served(
    clients, most_deaths, point, resumes
):
    server, deadly = Server(clients, 24, resumes=resumes), clients // 3
    server.finish(lambda client, generated: (client, generated) == (deadly, point))
    assert server.outcomes == {**dict.fromkeys(range(clients), "served"), deadly: "refused"}
    assert 3 <= server.deaths <= most_deaths

    saved = [each.state for each in server.told if isinstance(each, SaveState)][-1]
    with pytest.raises(ApiError, match="SIGSEGV"):
        Blame(SimpleNamespace(saved_state=saved)).quarantine.check(deadly.to_bytes(2))


@seeded(5)
def test_a_request_that_dies_at_no_fixed_point_is_found_too(random):
    server, deadly = Server(256, 40), random.randrange(256)
    points = random.sample(range(40), 20)
    server.finish(lambda client, at: (client, at) == (deadly, points[server.deaths]))
    assert Counter(server.outcomes.values()) == {"served": 255, "refused": 1}
    assert server.outcomes[deadly] == "refused"
    assert server.deaths <= 8
