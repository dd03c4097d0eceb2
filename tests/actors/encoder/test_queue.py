from actors.encoder.queue import MAX_BATCH_IMAGES, EncodingQueue, Stage, Waiter
from actors.messages import Embed, ImageFile
from supervisor.ipc.messages import Identity

WHO = Identity("any", 0)
BATCH_ROWS = 100


def waiter(name, arrival=0, rows=10, alone=False):
    embed = Embed(name, arrival, WHO, 0, name, ImageFile(b""), rows, (1, 1, rows), alone)
    return Waiter(embed, WHO, link=None)


def queue_of(*waiters):
    queue = EncodingQueue(BATCH_ROWS)
    for each in waiters:
        queue.add(each)
    return queue


def prepare_all(queue):
    names = ""
    while encoding := queue.start_preparing():
        names += encoding.embed.id
        queue.finish_preparing("pixels")
    return names


def batches(queue):
    """As if preparing took no time."""
    found = []
    while prepare_all(queue) or queue.at(Stage.PREPARED):
        batch = queue.start_batch()
        found.append("".join(each.embed.id for each in batch))
        prepare_all(queue)
        for encoding in batch:
            queue.remove(*encoding.waiters)
        queue.finish_batch()
    return found


def test_one_large_image_is_prepared_while_the_tower_runs_and_no_more():
    queue = queue_of(*(waiter(name, rows=5000) for name in "abc"))
    assert prepare_all(queue) == "a"
    queue.start_batch()
    assert prepare_all(queue) == "b"


def test_small_images_share_a_batch_in_order_of_arrival_and_none_overtakes_a_large_one():
    sizes = {"a": 60, "b": 40, "c": 1, "d": 500, "e": 1, "f": 1}
    waiters = [waiter(name, arrival, rows) for arrival, (name, rows) in enumerate(sizes.items())]
    assert list(map(sorted, batches(queue_of(*reversed(waiters))))) == [
        ["a", "b"],
        ["c"],
        ["d"],
        ["e", "f"],
    ]


def test_a_batch_of_tiny_images_is_bounded_by_their_number():
    queue = queue_of(*(waiter(chr(65 + index), rows=1) for index in range(MAX_BATCH_IMAGES + 2)))
    assert list(map(len, batches(queue))) == [MAX_BATCH_IMAGES, 2]


def test_an_idle_tower_takes_the_first_image_at_once():
    queue = queue_of(waiter("a"), waiter("b"))
    queue.start_preparing()
    queue.finish_preparing("pixels")
    queue.start_preparing()
    assert [each.embed.id for each in queue.start_batch()] == ["a"]


def test_a_suspect_shares_the_encoder_with_nothing():
    queue = queue_of(waiter("a", 0), suspect := waiter("b", 1, alone=True), waiter("c", 2))
    assert prepare_all(queue) == "a"
    [first] = queue.start_batch()
    assert prepare_all(queue) == ""
    queue.remove(*first.waiters)
    queue.finish_batch()
    assert prepare_all(queue) == "b"
    queue.start_batch()
    assert prepare_all(queue) == ""
    queue.remove(suspect)
    queue.finish_batch()
    assert prepare_all(queue) == "c"


def test_an_image_whose_request_left_gives_up_its_place():
    queue = queue_of(gone := waiter("a", 0, rows=5000), waiter("b", 1, rows=5000))
    assert prepare_all(queue) == "a"
    queue.remove(gone)
    assert batches(queue) == ["b"]


def test_whoever_joins_too_late_for_an_answer_is_queued_again():
    queue = queue_of(first := waiter("a"))
    prepare_all(queue)
    [running] = queue.start_batch()
    assert queue.add(waiter("a", 1)) is running
    queue.remove(first)
    queue.finish_batch()
    assert running.pixels is None
    assert batches(queue) == ["a"]
