"""The short forms of the soaks."""

import pytest

from bench import chaos
from bench.hosts.stores import Store
from bench.scenarios.__main__ import main as scenario

pytestmark = pytest.mark.heavy

NO_STORE = Store.obstacle("datasystem")


@pytest.mark.skipif(bool(NO_STORE), reason=str(NO_STORE))
def test_traffic_that_would_fill_the_store_many_times_is_answered_and_leaves_nothing():
    assert scenario(["s1", "--short"]) == 0


def test_under_random_faults_each_request_resumes_and_each_restart_has_its_fault(tiny_model):
    settings = [
        f"model.name={tiny_model}",
        "model.processor.size.longest_edge=512",
        "model.max_len=2048",
        "engine.kv_cache_mb=1",
        "transfer.capacity_mb=2",
        "supervisor.integrity_interval_s=1",
    ]
    flags = ["--on-failure=resume", "--minutes=0.4", "--gap-s=2", "--legs=3", "--questions=10"]
    assert chaos.main([*flags, *(f"--set={each}" for each in settings)]) == 0
