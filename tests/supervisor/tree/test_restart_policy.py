import pytest

from supervisor.tree.restart_policy import (
    LONGEST_BACKOFF_S,
    Failed,
    GiveUp,
    Kill,
    RestartPolicy,
    Start,
)
from supervisor.tree.spec import ActorSpec, GroupSpec, Intensity, dependencies
from tests.seeded import seeded


def group(names, strategy="one_for_one", **options):
    return GroupSpec(f"[{names}]", strategy, tuple(ActorSpec(n, "") for n in names), **options)


def policy_of(*nodes, max_restarts=2, give_up_after_s=600):
    intensity = Intensity(max_restarts, 100, give_up_after_s)
    return RestartPolicy(GroupSpec("root", "one_for_one", nodes), intensity)


def live(policy, name, start, *, ready=None, death):
    """One incarnation of `name`. Returns what its death leads to."""
    assert Start(name) in policy.due(start)
    if ready is not None:
        policy.ready(name, ready)
    actions = policy.down(name, death)
    policy.reaped(name)
    return actions


def test_restarts_are_immediate_up_to_the_intensity_and_then_wait():
    policy = policy_of(group("a"))
    assert [live(policy, "a", at, ready=at, death=at + 1) for at in range(3)] == [
        [],
        [],
        [Failed("a", "died 3 times within 100 s of service", 1)],
    ]
    assert (policy.due(3.9), policy.state("a")) == ([], "failed")
    assert policy.due(4) == [Start("a")]


def test_deaths_further_apart_than_the_window_are_forgotten():
    policy = policy_of(group("a"))
    for at in range(0, 600, 60):
        assert live(policy, "a", at, ready=at, death=at + 60) == []


def test_time_spent_loading_does_not_count_towards_the_window():
    policy = policy_of(group("a"))
    ends = [live(policy, "a", at, ready=at + 999, death=at + 1000) for at in (0, 1000, 2000)]
    assert [len(actions) for actions in ends] == [0, 0, 1]


def test_back_off_doubles_up_to_a_limit_and_ends_with_a_good_start():
    policy = policy_of(group("a"))
    ends = [live(policy, "a", at, death=at) for at in range(0, 1000, 100)]
    assert ends[:2] == [[], []]
    assert [failed.retry_in_s for [failed] in ends[2:]] == [4, 8, 16, 32, 60, 60, 60, 60]

    assert live(policy, "a", 1000, ready=1000, death=1001) == []
    ends = [live(policy, "a", at, death=at) for at in (1001, 1002, 1004)]
    assert ends == [[], [], [Failed("a", "failed to start (3 in a row)", 4)]]


def test_a_one_for_all_group_shares_one_intensity():
    policy = policy_of(group("ab", "one_for_all"))
    for name, other in ("ab", "ba", "ab"):
        for start in policy.due(0):
            policy.ready(start.name, 0)
        kill, *rest = policy.down(name, 0)
        assert kill == Kill(other, name)
        policy.reaped(name)
        policy.reaped(other)
    assert rest == [Failed("[ab]", "died 3 times within 100 s of service", 1)]


def test_only_the_failure_of_a_whole_vital_group_escalates():
    policy = policy_of(group("ab", vital=True), group("c"), max_restarts=0, give_up_after_s=0)
    for start in policy.due(0):
        policy.ready(start.name, 0)
    assert [type(policy.down(name, 1)[0]) for name in "cab"] == [Failed, Failed, GiveUp]


@pytest.mark.parametrize(
    ("strategy", "pairs"),
    [("one_for_one", ""), ("rest_for_one", "cd ce"), ("one_for_all", "ca cb cd ce")],
)
def test_a_strategy_restarts_the_groups_within_its_group_whole(strategy, pairs):
    root = GroupSpec("outer", strategy, (group("ab"), ActorSpec("c", ""), group("de")))
    assert [owner.name + other.name for owner, other, _ in dependencies(root)] == pairs.split()


def test_an_actor_starts_once_its_owner_on_any_of_its_hosts_is_ready():
    owners = (ActorSpec(host, "", hosts=(host,)) for host in "ab")
    workers = (ActorSpec("w", "", hosts=("a", "b")), ActorSpec("v", "", hosts=("a",)))
    nested = (*owners, GroupSpec("workers", "one_for_one", workers))
    policy = policy_of(GroupSpec("outer", "rest_for_one", nested))
    assert policy.due(0) == [Start("a"), Start("b")]
    policy.ready("b", 0)
    assert policy.due(0) == [Start("w")]
    policy.ready("a", 0)
    assert policy.due(0) == [Start("v")]


def test_the_tree_gives_up_when_its_vital_actors_wait_for_an_owner_that_cannot_start():
    nested = (ActorSpec("k", ""), group("ab", vital=True))
    policy = policy_of(GroupSpec("outer", "rest_for_one", nested))
    *_, [last] = (live(policy, "k", now, death=now) for now in range(3))
    assert last == GiveUp("k", "k failed to start (3 in a row)")
    assert policy.state("a") == "failed"


@seeded(100)
def test_in_any_order_of_events_no_actor_runs_twice_and_the_tree_heals(random):
    policy = policy_of(group("ab"), group("cde", "one_for_all"), group("fgh", "rest_for_one"))
    takes_along = {"a": "", "b": "", "c": "de", "d": "ce", "e": "cd", "f": "gh", "g": "h", "h": ""}
    together = {name: each for each in ("a", "b", "cde", "fgh") for name in each}
    states, not_before, now = dict.fromkeys(together, "gone"), {}, 0.0

    def advance(name):
        if states[name] == "starting":
            policy.ready(name, now)
            states[name] = "ready"
        elif states[name] == "dying":
            policy.reaped(name)
            states[name] = "gone"

    def start_due():
        for name in (start.name for start in policy.due(now)):
            assert states[name] == "gone"
            assert now >= not_before.get(together[name], 0)
            assert all(states[other] != "dying" for other in together[name])
            if name in "gh":
                assert all(states[other] == "ready" for other in "fgh".partition(name)[0])
            states[name] = "starting"

    for _ in range(150):
        now += random.choice([0, 0, 0.1, 5])
        name = random.choice(list(states))
        if states[name] in ("starting", "ready") and random.random() < 0.4:
            actions = policy.down(name, now)
            taken = [other for other in takes_along[name] if states[other] in ("starting", "ready")]
            assert actions[: len(taken)] == [Kill(other, name) for other in taken]
            states.update(dict.fromkeys([name, *taken], "dying"))
            for failed in actions[len(taken) :]:
                not_before[together[name]] = now + failed.retry_in_s
        else:
            advance(name)
        start_due()
        assert all((policy.state(name) == "ready") == (states[name] == "ready") for name in states)

    now += LONGEST_BACKOFF_S
    for name in list(states) * 4:
        advance(name)
        start_due()
    assert {policy.state(name) for name in states} == {"ready"}


def test_a_death_before_all_of_a_one_for_all_group_are_ready_is_a_failed_start():
    policy = policy_of(group("ab", "one_for_all"), max_restarts=100)
    for at in (0, 1, 3):
        policy.due(at)
        policy.ready("b", at)
        _, *rest = policy.down("b", at)
        policy.reaped("a")
        policy.reaped("b")
    assert rest == [Failed("[ab]", "failed to start (3 in a row)", 4)]


def test_deaths_with_a_lost_host_never_make_a_replica_fail():
    policy = policy_of(group("a", vital=True), max_restarts=0)
    for at in range(10):
        assert policy.due(at) == [Start("a")]
        if at % 2:
            policy.ready("a", at)
        assert policy.down("a", at, blameless=True) == []
        policy.reaped("a")


def fail_until_given_up(policy, now, load_s=0):
    """Every start fails after `load_s`. Returns the times of the starts, and of the end."""
    starts, loading = [], {}
    for at in range(now, 10_000):
        for start in policy.due(at):
            starts.append(at)
            loading[start.name] = at + load_s
        for name in [name for name, end in loading.items() if end <= at]:
            del loading[name]
            policy.down(name, at)
            policy.reaped(name)
        if policy.give_up(at):
            return starts, at
    return starts, None


def test_a_tree_that_never_served_gives_up_at_once():
    assert fail_until_given_up(policy_of(group("a", vital=True)), 0) == ([0, 1, 2], 2)


def test_a_tree_that_has_served_spaces_its_starts_and_makes_the_last_at_the_deadline():
    policy = policy_of(group("a", vital=True), give_up_after_s=200)
    live(policy, "a", 0, ready=0, death=1000)
    starts, end = fail_until_given_up(policy, 1000)
    assert [at - 1000 for at in starts] == [0, 1, 3, 7, 15, 31, 63, 123, 183, 200]
    assert end == 1200


def test_kills_beyond_the_intensity_only_back_off_however_long_they_go_on():
    policy = policy_of(group("a", vital=True), max_restarts=5)
    ends = [live(policy, "a", at, ready=at, death=at + 1) for at in range(0, 6100, 61)]
    assert ends[:5] == [[]] * 5
    assert [failed.retry_in_s for [failed] in ends[5:]] == [1, 2, 4, 8, 16, 32] + [60] * 89


def test_a_successor_that_loads_past_the_deadline_is_not_cut_off():
    policy = policy_of(group("a", vital=True), max_restarts=0)
    live(policy, "a", 0, ready=0, death=0)
    assert policy.due(1) == [Start("a")]
    assert policy.give_up(5000) is None


def test_replicas_whose_slow_failures_overlap_still_end_the_tree():
    policy = policy_of(group("ab", vital=True))
    for start in policy.due(0):
        policy.ready(start.name, 0)
    for name in "ab":
        policy.down(name, 100)
        policy.reaped(name)
    policy.due(100)
    for name, at in ("a", 101), ("b", 200):
        policy.down(name, at)
        policy.reaped(name)
    assert 700 <= fail_until_given_up(policy, 200, load_s=200)[1] <= 700 + 200 + LONGEST_BACKOFF_S


def test_the_time_to_give_up_runs_only_while_no_replica_is_ready_and_none_is_stopped():
    policy = policy_of(group("ab", vital=True))
    policy.due(0)
    policy.ready("b", 0)
    policy.down("a", 0)
    policy.reaped("a")
    assert fail_until_given_up(policy, 0)[1] is None
    policy.hold("b")
    assert fail_until_given_up(policy, 0)[1] is None


def test_a_replica_that_is_never_tried_again_ends_the_tree_at_the_deadline():
    policy = policy_of(group("a", vital=True))
    live(policy, "a", 0, ready=0, death=0)
    policy.retire("a", "has a bad card", 0)
    assert policy.give_up(599) is None
    assert policy.give_up(600) == GiveUp("a", "a has a bad card, and [a] could not serve for 600 s")
