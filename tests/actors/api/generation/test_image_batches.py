from actors.api.generation.image_batches import image_batches
from actors.messages import Image
from npu.multimodal.layout import ImageLayout


def batches(rows, most_rows=10**6, encoders=1, digests=None):
    images = [
        Image(str(digest), 0, ImageLayout((), ((0, count),), (1, 1, count)))
        for digest, count in zip(digests or range(len(rows)), rows, strict=True)
    ]
    return [len(each) for each in image_batches(images, most_rows, encoders)]


def test_ordinary_requests_are_one_batch_and_every_encoder_has_work():
    assert batches([1000] * 5) == [5]
    assert batches([5000] * 2) == [2]
    assert batches([5000] * 10, encoders=4) == [8, 2]


def test_a_long_video_costs_a_few_round_trips_and_a_still_one_none():
    assert batches([32] * 384) == [128] * 3
    assert batches([32] * 384, digests="a" * 384) == [384]


def test_only_a_batch_of_one_image_exceeds_its_share_of_the_store():
    assert batches([4, 4, 4, 11, 1, 1], most_rows=10) == [2, 1, 1, 2]
