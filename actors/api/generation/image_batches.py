"""Divides a request's images into the batches whose embeddings are in the store together. Pure."""

from collections.abc import Sequence

from actors.messages import Image

# A batch of this many rows keeps a tower and an engine busy while the next is arranged.
_ENOUGH_ROWS = 4096
# An encoder prepares one image while it runs another.
_IMAGES_PER_ENCODER = 2


def image_batches(images: Sequence[Image], most_rows: int, encoders: int) -> list[range]:
    """The images' indexes, in order. Only a batch of one image can have over `most_rows`."""
    batches, start, digests, total = [], 0, set[str](), 0
    for index, image in enumerate(images):
        if image.digest in digests:  # a still video's frames are stored once
            continue
        is_enough = total >= _ENOUGH_ROWS and len(digests) >= _IMAGES_PER_ENCODER * encoders
        if digests and (is_enough or total + image.layout.rows > most_rows):
            batches.append(range(start, index))
            start, digests, total = index, set(), 0
        digests.add(image.digest)
        total += image.layout.rows
    return [*batches, range(start, len(images))]
