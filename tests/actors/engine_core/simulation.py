"""The real Scheduler, driven as the engine drives it, over a KV cache that can be checked.

A position's KV is all that the model would have seen up to there, so a wrong prefix hit, or a block
that somebody else has written to, shows when it is read.
"""

from collections import Counter

from msgspec.structs import replace

from actors.engine_core.request_state import EngineRequest
from actors.engine_core.scheduler import Limits, Scheduler
from actors.engine_core.sequence import State
from actors.messages import Image, Isolation, Request, StatusReport
from npu.batch import Sampling
from npu.multimodal.layout import ImageLayout

IMAGE_TOKEN, STOP_TOKEN = 1, 9
LAYOUT = ImageLayout((IMAGE_TOKEN,) * 3, ((0, 3),), (1, 1, 1))


def request(arrival, tokens, *, output=4, images=(), **fields):
    max_len, stop = len(tokens) + output, (STOP_TOKEN,)
    return Request(
        f"{arrival}.", arrival, list(tokens), images, Sampling(), max_len, stop, **fields
    )


def inputs(tokens, images):
    seen = list(tokens)
    for image in images:
        seen[image.start : image.start + 3] = [(image.digest, row) for row in range(3)]
    return tuple(seen)


class Engine:
    def __init__(self, random):
        self.random = random
        self.decodes = random.random() < 0.75
        self.has_many_clients = random.random() < 0.5
        size = random.choice([1, 2, 4])
        self.limits = Limits(
            num_blocks=random.randint(24, 48) // size,
            block_size=size,
            max_batch_tokens=random.choice([1, 4, 16]),
            max_sequences=random.choice([2, 8, 8]),
            prefix_cache=random.random() < 0.8,
        )
        self.scheduler = Scheduler(self.limits, decodes=self.decodes)
        self.jobs = {}
        self.arrivals = 0
        self.outcomes = Counter()
        self.steps = 0
        self.running = []
        self._preempted = []
        self._kv = {}

    def arrive(self):
        """Prompts share prefixes, and some differ only in their images."""
        random, images = self.random, ()
        tokens = random.choices([IMAGE_TOKEN, 2], [9, 1], k=random.randint(1, 14))
        if len(tokens) > 5 and random.random() < 0.5:
            images = (Image(random.choice("ab"), start := random.randrange(3), LAYOUT),)
            tokens[start : start + 3] = LAYOUT.tokens
        fields = {"output": random.randint(1, 10), "images": images}
        if random.random() < 0.2:
            fields["isolation"] = Isolation(random.choice("ab"), random.choice([0, 2]), 5)
        if self.has_many_clients:
            fields["tenant"], fields["priority"] = random.choice("aab"), random.choice([0, 0, -1])
            fields["parent"] = -ord(fields["tenant"]) if random.random() < 0.5 else None
        self._add(request(self.arrivals, tokens, **fields))
        self.arrivals += 1

    def abort(self):
        if self.jobs:
            self._end(self.random.choice(list(self.jobs.values())))

    def peers_move(self):
        """Other actors do what is theirs to do."""
        while self._preempted:
            self._add(self._preempted.pop())
        for job in self.in_state(State.HELD):
            sequence = job.sequence
            if sequence.computed == len(sequence.tokens):
                self._read(sequence, sequence.computed)
                self._end(job)
            elif self.decodes and not self.running and self.random.random() < 0.5:
                self._read(sequence, sequence.computed)
                self._kv.update(self._entries(sequence, sequence.computed, len(sequence.tokens)))
                self.scheduler.advance(sequence, sequence.left)
                self._draw(job)
            else:
                self.scheduler.begin_prompt(sequence)

    def advance(self):
        """Ends the running step, and begins the next."""
        self._end_step()
        for sequence, count in self._plan():
            job, start = self.jobs[sequence.request.id], sequence.computed
            job.working += 1
            self.running.append((job, count, self._entries(sequence, start, start + count)))

    def admit(self):
        self.scheduler.admit()
        for sequence in self.scheduler.take_preempted():
            old = self.jobs.pop(sequence.request.id).sequence.request
            again = {"tokens": sequence.tokens, "generated": sequence.generated}
            self._preempted.append(replace(old, id=f"{old.id}.", **again))

    def happen(self):
        events = [self.arrive, self.abort, self.peers_move, self.advance]
        self.random.choices(events, [2, 1, 3, 6])[0]()
        self.admit()

    def in_state(self, *states):
        return [job for job in self.jobs.values() if job.sequence.state in states]

    def status_report(self):
        statuses = [job.request_status() for job in self.jobs.values()]
        return StatusReport(statuses, self.steps, bool(self.running))

    def _plan(self):
        while True:
            step = self.scheduler.plan()
            planned = [sequence for sequence, _ in step.batch]
            streams = [job.sequence for job in self.in_state(State.DECODING)]
            if step.group:
                assert {each.request.isolation.group for each in planned} == {step.group}
            else:
                assert {each for each in streams if not each.request.isolation} <= set(planned)
                isolations = [(each.generated, each.request.isolation) for each in planned]
                assert not any(at < each.end for at, each in isolations if each and not each.start)
            assert len(planned) == len(set(planned))
            counts = [count for each, count in step.batch if each.state is State.PROMPT]
            assert sum(counts) <= self.limits.max_batch_tokens
            assert 0 not in counts
            self.admit()
            batch = [each for each in step.batch if each[0].state is not State.GONE]
            if batch or not planned:
                return batch
            self.steps += 1

    def _end_step(self):
        running, self.running = self.running, []
        for _, _, entries in running:  # an abort does not stop the device from writing
            self._kv.update(entries)
        for job, count, _ in running:
            job.working -= 1
            if job.id in self.jobs:
                sequence = job.sequence
                self.scheduler.advance(sequence, count)
                self._read(sequence, sequence.computed)
                if sequence.computed == len(sequence.tokens):
                    self._draw(job)
        self.steps += bool(running)

    def _draw(self, job):
        token = self.random.choices([IMAGE_TOKEN, 2, STOP_TOKEN], [20, 2, 1])[0]
        if self.random.random() < 0.02:
            self._end(job, spoiled=True)
        elif self.scheduler.drew(job.sequence, token):
            self._end(job)
        assert len(job.sequence.tokens) <= job.sequence.request.max_len

    def _entries(self, sequence, start, end):
        seen, size = inputs(sequence.tokens, sequence.request.images), self.limits.block_size
        return {
            (sequence.blocks[at // size], at % size): seen[: at + 1] for at in range(start, end)
        }

    def _read(self, sequence, end):
        expected = self._entries(sequence, 0, end)
        assert [self._kv.get(place) for place in expected] == list(expected.values())

    def _add(self, request):
        self.jobs[request.id] = EngineRequest(self.scheduler.add(request), None, None)

    def _end(self, job, *, spoiled=False):
        del self.jobs[job.id]
        self.scheduler.remove(job.sequence, spoiled=spoiled)
        self.outcomes[job.sequence.request.arrival] += 1
