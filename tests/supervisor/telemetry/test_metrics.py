from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from actors.series import SERIES
from supervisor.ipc.messages import Load
from supervisor.telemetry.counters import Counters
from supervisor.telemetry.metrics import SupervisionCollector
from supervisor.tree.spec import ActorSpec

LEADER, RANK = (ActorSpec(name, "", role="decode") for name in ("leader", "rank"))


def scrape(counters, *rows):
    text = generate_latest(SupervisionCollector(lambda: counters.census(list(rows), {}), SERIES))
    families = text_string_to_metric_families(text.decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_totals_go_on_across_incarnations_while_gauges_are_those_of_the_living():
    counters = Counters()
    counters.ended("leader", Load(9, 9, {"busy_us": 1_500_000, "kv_blocks_used": 90}))
    counters.restarted("leader", "stalled")
    loads = [Load(2, 1, {"busy_us": 250_000, "kv_blocks_used": 7})] * 2
    series = scrape(counters, counters.row(LEADER, "draining", loads, leads=True))

    labels = "leader", "decode"
    assert series["vigil_busy_seconds_total", *labels] == 2
    assert series["vigil_kv_blocks_used", *labels] == 14
    assert (series["vigil_in_flight", *labels], series["vigil_queue_depth", *labels]) == (4, 2)
    assert series["vigil_restarts_total", "leader", "stalled", "decode"] == 1
    assert series["vigil_restarts_total", "leader", "crashed", "decode"] == 0
    states = {key[-1] for key, value in series.items() if key[0] == "vigil_actor_state" and value}
    assert states == {"draining"}


def test_a_groups_work_is_counted_once():
    counters, loads = Counters(), [Load(1, 0, {"steps": 5})]
    rows = [counters.row(each, "ready", loads, leads=each is LEADER) for each in (LEADER, RANK)]
    assert [key[1] for key in scrape(counters, *rows) if key[0] == "vigil_steps_total"] == [
        "leader"
    ]
    assert counters.census(rows, {}).totals == {"decode": {"steps": 5}}


def test_times_to_detect_fall_into_cumulative_buckets():
    counters = Counters()
    for after_s in (0.1, 3.0, 999):
        counters.detected("decode", "stalled", after_s)
    series, name = scrape(counters), "vigil_time_to_detect_seconds"
    counts = [series[f"{name}_bucket", le, "stalled", "decode"] for le in ("0.1", "4.0", "+Inf")]
    assert (counts, series[f"{name}_sum", "stalled", "decode"]) == ([1, 2, 3], 1002.1)
