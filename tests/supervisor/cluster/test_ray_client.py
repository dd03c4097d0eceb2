import pytest

from supervisor.cluster.hosts import ClusterError
from supervisor.cluster.ray_client import Node, Survey, check_labels, own_name, reservations
from supervisor.tree.spec import ActorSpec

pytestmark = pytest.mark.heavy


def node(label, ip, npus=0, alive=True):
    return Node(ip, label, ip, alive, {"GPU": 0, "NPU": npus})


OWN = node("a", "10.0.0.1", 2)
SURVEY = Survey(OWN, [OWN, node("b", "10.0.0.2", 8), node("c", "10.0.0.3", alive=False)])


def spec(device, *hosts):
    return ActorSpec("x", "", devices=(device,), hosts=hosts)


def test_a_label_that_no_node_has_is_refused_and_that_of_a_dead_node_is_not():
    check_labels(SURVEY, "abc")
    with pytest.raises(ClusterError, match=r"has vigil-host=d; its nodes have a, b, c$"):
        check_labels(SURVEY, "d")


def test_a_label_on_two_live_machines_is_refused():
    survey = Survey(OWN, [*SURVEY.labelled, node("b", "10.0.0.4"), node("c", "10.0.0.5")])
    check_labels(survey, "c")
    with pytest.raises(ClusterError, match=r"vigil-host=b: 10\.0\.0\.2, 10\.0\.0\.4"):
        check_labels(survey, "b")


def test_a_supervisor_without_a_label_never_takes_the_name_of_another_host(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "b")
    unlabelled = Survey(node(None, "10.0.0.9"), SURVEY.labelled)
    assert [own_name(SURVEY, "b"), own_name(unlabelled, "c")] == ["a", "b"]
    assert own_name(unlabelled, "b") == "10.0.0.9"


def test_each_host_reserves_the_cards_of_all_that_may_run_there():
    specs = [spec("npu:1"), spec("npu:3", "b", "c"), spec("npu:0", "b")]
    assert reservations(SURVEY, "a", specs) == {"a": {"NPU": 2}, "b": {"NPU": 4}, "c": {"NPU": 4}}


def test_the_supervisors_host_needs_no_agent_for_the_cpu():
    assert reservations(SURVEY, "a", [spec("cpu"), spec("cpu", "b", "a")]) == {"b": {}}


def test_more_cards_than_ray_counts_are_refused():
    with pytest.raises(ClusterError, match="the host b needs 1 GPU, and Ray counts 0"):
        reservations(SURVEY, "a", [spec("cuda:0", "b")])
