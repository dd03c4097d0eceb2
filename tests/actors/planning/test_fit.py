import pytest

from actors.planning import memory_plan
from actors.planning.devices import MB, model_for
from actors.planning.fit import require_fit, with_api_budget_that_fits
from conf.loader import ConfError, load
from npu.config.hub import locate


@pytest.fixture
def api_budget_on(monkeypatch):
    def plan(host_mb, *overrides):
        monkeypatch.setattr(memory_plan, "host_memory_bytes", lambda: host_mb * MB)
        monkeypatch.setattr(memory_plan, "supported_instruction_sets", lambda: ["avx2"])
        monkeypatch.setattr(memory_plan, "is_built", lambda _: True)
        conf = load("conf/epd.toml", ["model.device=cpu", *overrides])
        model = model_for(conf, locate(conf.model.name))
        require_fit(conf := with_api_budget_that_fits(conf, model), model)
        return conf.api.max_memory_mb

    return plan


# A virtual machine of 4 GB has about 3,800 MB after the kernel's own.
@pytest.mark.parametrize(("host_mb", "budget_mb"), [(4096, 512), (3800, 384), (3200, 128)])
def test_the_default_conf_starts_on_a_small_host(api_budget_on, host_mb, budget_mb, caplog):
    assert api_budget_on(host_mb) == budget_mb
    assert (f"api.max_memory_mb is lowered to {budget_mb}" in caplog.text) == (budget_mb < 512)


def test_a_budget_that_the_operator_chose_is_not_lowered(api_budget_on):
    with pytest.raises(ConfError, match=r"does not fit.*api\.max_memory_mb="):
        api_budget_on(3800, "api.max_memory_mb=600")
