from contextlib import ExitStack

from actors.api.lifecycle.request_state import RequestState
from actors.api.routing.fair_queue import FairQueue


class Encoder:
    """Serves the lowest number first, one request at a time."""

    def __init__(self):
        self.queue, self.waiting, self.arrivals = FairQueue(), {}, 0

    def send(self, tenant, image_tokens):
        state = RequestState("r", self.arrivals, 0.0, set())
        state.tenant, self.arrivals = tenant, self.arrivals + 1
        block = ExitStack()
        order = block.enter_context(self.queue.place(state, image_tokens))
        assert order not in self.waiting
        self.waiting[order] = state, block
        return state

    def serve(self):
        state, block = self.waiting.pop(min(self.waiting))
        block.close()
        return state


def test_one_keys_requests_keep_their_order_whatever_their_size():
    encoder = Encoder()
    sent = [encoder.send("", tokens) for tokens in (16_000, 64, 1088, 64)]
    assert [encoder.serve() for _ in sent] == sent


def test_another_keys_image_waits_for_one_request_of_a_thousand():
    encoder = Encoder()
    for _ in range(1000):
        encoder.send("greedy", 1088)
    for _ in range(100):
        modest = encoder.send("modest", 64)
        assert [encoder.serve().tenant, encoder.serve()] == ["greedy", modest]


def test_two_busy_keys_get_equal_image_tokens_however_long_one_was_alone():
    encoder, sizes = Encoder(), {"early": 1000, "late": 100}
    for _ in range(600):
        encoder.send("early", sizes["early"])
    for _ in range(500):
        encoder.serve()
    for _ in range(600):
        encoder.send("late", sizes["late"])
    served = [encoder.serve().tenant for _ in range(220)]
    assert (served.count("early"), served.count("late")) == (20, 200)


def test_a_later_attempt_and_another_choice_keep_the_requests_place():
    encoder = Encoder()
    first = encoder.send("", 64)
    for _ in range(10):
        encoder.send("", 64)
    assert encoder.serve() is first
    sibling = RequestState("r", 99, 0.0, set())
    sibling.siblings = first.siblings
    with encoder.queue.place(first, 64) as again, encoder.queue.place(sibling, 64) as other:
        assert again < other < min(encoder.waiting)
