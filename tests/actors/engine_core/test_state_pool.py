"""The real Scheduler, driven as the executor drives it, over pages that can be checked.

A page holds all the tokens that its state has seen. So a wrong snapshot, a token that enters a
state twice, or a page that somebody else has written, shows when the page is read.
"""

from collections import Counter
from random import Random

import pytest

from actors.engine_core.scheduler import Limits, Scheduler
from actors.engine_core.sequence import State
from npu.batch import EMPTY_STATE
from tests.actors.engine_core.simulation import request

END = 3


@pytest.fixture(autouse=True)
def _snapshots_at_every_block(monkeypatch):
    monkeypatch.setattr("actors.engine_core.state_pool.OUTPUT_INTERVAL", 4)


class Engine:
    def __init__(self, random):
        self.random, self.pages, self.running, self.events = (
            random,
            {EMPTY_STATE: ()},
            [],
            Counter(),
        )
        limits = Limits(
            num_blocks=random.choice([12, 64]),
            block_size=4,
            max_batch_tokens=random.choice([3, 40]),
            max_sequences=8,
            state_pages=random.choice([2, 3, 5, 8, 11, 30]),
            end_tokens=(END,),
        )
        self.scheduler = Scheduler(limits, decodes=True)

    def happen(self):
        self.random.choices([self.arrive, self.peer_acts, self.step], [1, 3, 9])[0]()
        self.scheduler.admit()

    def arrive(self):
        tokens = self.random.choices([1, 2, END], [30, 1, 1], k=self.random.randint(1, 30))
        self.events["arrivals"] += 1
        self.scheduler.add(request(self.events["arrivals"], tokens, output=12))

    def peer_acts(self):
        scheduler, random = self.scheduler, self.random
        for sequence in list(scheduler.holders):
            if sequence.paused:
                scheduler.resume(sequence)
            elif random.random() < 0.03:
                scheduler.remove(sequence, spoiled=random.random() < 0.5)
            elif sequence.state is not State.HELD:
                continue
            elif len(sequence.tokens) in sequence.states:  # the hand-over has arrived
                self.pages[sequence.states[len(sequence.tokens)]] = tuple(sequence.tokens)
                scheduler.advance(sequence, sequence.left)
                self._draw(sequence, 1)
                self.events["hand-overs"] += 1
            elif random.random() < 0.3:
                self.events["blocks not sent"] += len(sequence.borrowed)
                scheduler.begin_hand_over(sequence)
            else:
                scheduler.begin_prompt(sequence)

    def step(self):
        scheduler = self.scheduler
        if len(self.running) == 2 or (self.running and not scheduler.can_plan_ahead()):
            self._land()
            return
        batch = scheduler.plan().batch
        scheduler.admit()
        if batch := [each for each in batch if each[0].state is not State.GONE]:
            self.events["overlaps"] += bool(self.running)
            self._launch(batch)
        elif self.running:
            self._land()

    def _launch(self, batch):
        """A token that is still in flight is always a 1."""
        pages = self.scheduler.states.pages_for(batch, self.scheduler.holders)
        written, row = pages.targets + [page for _, page in pages.within], 0
        assert len(set(written)) == len(written) and set(written).isdisjoint(pages.sources)
        for (sequence, count), source, target in zip(
            batch, pages.sources, pages.targets, strict=True
        ):
            start, tokens = sequence.computed + sequence.in_flight, (*sequence.tokens, 1)
            assert self.pages[source] == tokens[:start]
            self.events["hits"] += 0 < start == sequence.cached
            for at, page in [*pages.within, (row + count - 1, target)]:
                if row <= at < row + count:
                    self.pages[page] = tokens[: start + at - row + 1]
            row += count
        self.scheduler.launched([sequence for sequence, _ in batch])
        self.running.append((batch, written))

    def _land(self):
        scheduler, random = self.scheduler, self.random
        if random.random() < 0.1:
            self._fail()
            return
        batch, _ = self.running.pop(0)
        was_rewound = {sequence for sequence, _ in batch if sequence.is_rewound}
        scheduler.landed([sequence for sequence, _ in batch])
        for sequence, count in batch:
            if sequence.state is State.GONE:
                continue
            draws = count == sequence.left
            if sequence in was_rewound or (draws and random.random() < 0.1):
                scheduler.missed_draw(sequence, count, pause=random.random() < 0.5)
                self.events["late masks"] += 1
                continue
            scheduler.advance(sequence, count)
            if draws:
                self._draw(sequence, 1)

    def _fail(self):
        """The steps in flight leave rubbish. A smaller part of the first is tried again."""
        (failed, _), self.events["failures"] = self.running[0], self.events["failures"] + 1
        for batch, _ in self.running:
            self.scheduler.landed([sequence for sequence, _ in batch])
            for sequence, _ in batch:
                ahead = [page for at, page in sequence.states.items() if at > sequence.computed]
                self.pages.update(dict.fromkeys(ahead, "rubbish"))
        self.running = []
        if part := [(s, max(n // 2, 1)) for s, n in failed[::2] if s.state is not State.GONE]:
            self._launch(part)
            self._land()

    def _draw(self, sequence, token):
        if self.scheduler.drew(sequence, token):
            self.scheduler.remove(sequence)
            self.events["finished"] += 1


def test_every_step_reads_the_state_of_exactly_its_tokens_and_no_page_is_lost():
    events = Counter()
    for seed in range(80):
        engine = Engine(Random(seed))
        for _ in range(400):
            engine.happen()
        for _ in range(20_000):
            if not (engine.scheduler.holders or engine.scheduler.waiting):
                break
            engine.peer_acts()
            engine.step()
        else:
            pytest.fail(f"requests wait for ever, with the seed {seed}")
        pool = engine.scheduler.states.pool
        assert pool.free == pool.size and engine.scheduler.pool.free == engine.scheduler.pool.size
        events += engine.events
    kinds = ("hits", "overlaps", "failures", "late masks", "hand-overs", "blocks not sent")
    assert min(events[kind] for kind in kinds) > 100


def test_an_output_keeps_only_its_latest_snapshots_and_so_evicts_no_prompts():
    scheduler = Scheduler(Limits(64, 4, 64, 8, state_pages=6), decodes=True)
    for arrival, output in enumerate([100, 1]):
        sequence = scheduler.add(request(arrival, [1, 2] * 7, output=output))
        scheduler.admit()
        scheduler.begin_prompt(sequence)
        finish = None
        while not finish:
            [(_, count)] = batch = scheduler.plan().batch
            scheduler.states.pages_for(batch, scheduler.holders)
            scheduler.advance(sequence, count)
            finish = scheduler.drew(sequence, 1)
        scheduler.remove(sequence)
    assert sequence.cached == 12


def test_a_hand_over_skips_cached_kv_that_has_no_snapshot_and_a_prompt_computed_here_does_not():
    scheduler = Scheduler(Limits(64, 4, 64, 8, state_pages=8), decodes=True)
    first = scheduler.add(request(0, [1] * 14))
    scheduler.admit()
    scheduler.begin_hand_over(first)
    scheduler.advance(first, first.left)
    scheduler.drew(first, 1)

    received, computed = (scheduler.add(request(arrival, [1] * 22)) for arrival in (1, 2))
    scheduler.admit()
    scheduler.begin_hand_over(received)
    scheduler.begin_prompt(computed)
    assert (received.computed, received.blocks[:3]) == (12, first.blocks[:3])
    assert computed.computed == 0 and set(computed.blocks).isdisjoint(first.blocks)
    assert scheduler.pool.free == 64 - 4 - 3 - 6
