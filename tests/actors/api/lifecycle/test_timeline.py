from actors.api.lifecycle.timeline import Timeline
from actors.messages import Embedded, Leased, Preempted, Prefilled, Reserved, Started
from npu.batch import SampledToken

TOKEN = object()
HANDED_OVER = [
    ("decode", Reserved("a", 0), False),
    ("prefill", Started("a"), True),
    ("prefill", Prefilled("a", SampledToken(1, 0.0)), False),
    TOKEN,
    ("decode", Started("a"), True),
    TOKEN,
]


def spent(*events):
    """It has been read after one second, and each event comes a second after the last."""
    timeline = Timeline(0)
    timeline.enter("queue", 1)
    for now, event in enumerate(events, 2):
        if event is TOKEN:
            timeline.token(now)
        else:
            role, reply, working = event
            timeline.heard(f"{role}-0", role, reply, now, working=working)
    timeline.end(now)
    assert sum(timeline.spent_s.values()) == now
    return {phase: seconds for phase, seconds in timeline.spent_s.items() if seconds}


def test_decodes_first_step_after_a_hand_over_is_no_prefill():
    assert spent(*HANDED_OVER) == {
        "intake": 1,
        "queue": 2,
        "prefill": 1,
        "transfer": 1,
        "decode": 2,
    }


def test_a_request_is_being_encoded_until_its_last_image_is_done():
    images = [("encoder", Started("a"), True), ("encoder", Embedded("a"), True)]
    images += [("encoder", Embedded("a"), False)]
    phases = spent(("transfer", Leased("a", []), False), *images, *HANDED_OVER)
    assert (phases["encode"], phases["queue"]) == (2, 4)


def test_a_preempted_request_queues_and_prefills_again():
    phases = spent(*HANDED_OVER, ("decode", Preempted("a"), False), *HANDED_OVER)
    assert phases == {"intake": 1, "queue": 4, "prefill": 2, "transfer": 2, "decode": 5}
