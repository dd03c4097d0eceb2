import time

from actors.engine_core.block_pool import BlockPool, block_hash
from actors.messages import Image
from tests.actors.engine_core.simulation import LAYOUT
from tests.seeded import seeded


def hash_of(parent=b"p", tokens=(1, 1, 1, 1), image=None):
    """Of the block at positions 4 to 7. An image has three tokens."""
    return block_hash(parent, tokens, 4, [Image(*image, LAYOUT)] if image else [])


def test_a_hash_depends_on_the_parent_the_tokens_and_each_overlapping_image_with_its_offset():
    hashes = [hash_of(), hash_of(parent=b"q"), hash_of(tokens=(1, 1, 1, 2))]
    hashes += [hash_of(image=(digest, start)) for digest in "ab" for start in range(2, 8)]
    assert len(set(hashes)) == len(hashes)


def test_an_image_outside_the_block_does_not_change_its_hash():
    assert hash_of(image=("a", 1)) == hash_of(image=("a", 8)) == hash_of()


def test_empty_blocks_are_used_first_and_then_the_least_recently_used_cached_ones():
    pool = BlockPool(3)
    a, b, empty = (pool.allocate() for _ in range(3))
    pool.remember(a, b"a")
    pool.remember(b, b"b")
    for block in (a, b, empty):
        pool.release(block)
    pool.share(a)
    pool.release(a)

    assert [pool.allocate(), pool.allocate()] == [empty, b]
    assert (pool.find(b"a"), pool.find(b"b")) == (a, None)


def test_a_block_from_a_full_cache_costs_about_as_much_as_an_empty_one():
    pool = BlockPool(200_000)

    def cpu_s_to_cache(hashes):
        began = time.thread_time()
        for hash in hashes:
            pool.remember(block := pool.allocate(), hash.to_bytes(4))
            pool.release(block)
        return time.thread_time() - began

    filling_s = cpu_s_to_cache(range(pool.size))
    assert cpu_s_to_cache(range(pool.size, 2 * pool.size)) < 15 * filling_s


@seeded(100)
def test_a_block_in_use_is_never_given_out_and_a_hit_holds_what_its_hash_names(random):
    pool, held, contents = BlockPool(6), [], {}
    for _ in range(150):
        hash, event = bytes([random.randrange(8)]), random.random()
        if event < 0.4 and held:
            pool.release(held.pop(random.randrange(len(held))))
        elif event < 0.45:
            pool.forget(random.randrange(pool.size))
        elif event < 0.7 and (block := pool.find(hash)) is not None:
            assert contents[block] == hash
            pool.share(block)
            held.append(block)
        elif pool.free:
            block = pool.allocate()
            assert block not in held
            contents[block] = hash
            held.append(block)
            if random.random() < 0.7:
                pool.remember(block, hash)
        assert pool.free == pool.size - len(set(held))
