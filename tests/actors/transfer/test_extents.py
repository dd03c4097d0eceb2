from actors.transfer.extents import ExtentPool
from tests.seeded import seeded


def test_an_item_takes_scattered_room_in_several_pieces():
    pool = ExtentPool(100, 30)
    first, _, third = (pool.take(10) for _ in range(3))
    pool.give_back(third)
    pool.give_back(first)
    assert pool.take(15) == ((100, 10), (120, 5))


@seeded(100)
def test_no_byte_is_given_twice_and_all_room_comes_back_in_one_piece(random):
    pool, free, held = ExtentPool(7, 64), set(range(7, 71)), []
    for _ in range(80):
        if held and random.random() < 0.45:
            extents, taken = held.pop(random.randrange(len(held)))
            pool.give_back(extents)
            free.update(taken)
        else:
            size = random.randint(0, min(len(free), 20))
            extents = pool.take(size)
            taken = [at for offset, length in extents for at in range(offset, offset + length)]
            assert len(taken) == len(free.intersection(taken)) == size
            free.difference_update(taken)
            held.append((extents, taken))
        assert pool.free_bytes == len(free)
    for extents, _ in held:
        pool.give_back(extents)
    assert pool.take(64) == ((7, 64),)
