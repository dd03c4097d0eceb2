import dataclasses
from pathlib import Path
from signal import SIGKILL

from tests.supervisor.harness import TOYS

SPAWNED = dataclasses.replace(TOYS, spawn=True, variables=(("CARD", "3"),))


def title(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0 ").decode()


def variables(pid):
    return Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")


async def test_ps_names_each_actor_and_still_shows_its_environment(tree):
    environment = dataclasses.replace(TOYS, variables=(("CARD", "3"),))
    await tree.start(tree.toy("decode-0.rank-1", environment=environment))
    pid = tree.pid("decode-0.rank-1")
    assert [*map(title, tree.fork_servers())] == ["vigil fork server"]
    assert title(pid) == "vigil decode-0.rank-1"
    assert b"CARD=3" in variables(pid)


async def test_a_spawned_actor_is_the_spare_that_was_waiting_and_not_a_fork_of_it(tree):
    await tree.start(tree.toy("a", environment=SPAWNED))
    for incarnation in (1, 2):
        [spare] = tree.fork_servers()
        tree.signal("a", SIGKILL)
        await tree.ready("a", incarnation)
        assert tree.pid("a") == spare
        assert await tree.call("a", "variable", "CARD") == "3"
    assert tree.supervisor.last_exits["a"].detail == "killed by SIGKILL"
    await tree.close()
    assert tree.processes() == set()


async def test_each_spawned_actor_has_a_spare_of_its_own_until_it_is_forgotten(tree):
    a, b = (tree.toy(name, environment=SPAWNED) for name in "ab")
    await tree.start(a, b)
    assert len(tree.processes()) == 4
    tree.supervisor.host.forget(b)
    await tree.until(lambda: len(tree.processes()) == 3)
    assert tree.incarnations() == {"a": 0, "b": 0}
