import pytest

from conf.keys import KEYS
from conf.loader import load
from conf.reloading import _EFFECTS, Effect, effects


@pytest.mark.parametrize(
    ("setting", "effect"),
    [
        ("api.port=9", Effect.FIXED),
        ("admin.key=k", Effect.FIXED),
        ("log.format=json", Effect.FIXED),
        ("api.tls_cert=new.pem", Effect.FIXED),
        ("api.key=k", Effect.API),
        ("router.on_failure=resume", Effect.API),
        ("model.served_name=x", Effect.API),
        ("decode.replicas=3", Effect.SCALE),
        ("decode.tensor_parallel=2", Effect.GENERATION),
        ("supervisor.heartbeat_timeout_s=5", Effect.GENERATION),
        ("log.incident_dir=x", Effect.GENERATION),
    ],
)
def test_a_changed_key_has_its_effect_and_no_other_key_has_any(setting, effect):
    assert effects(load(None), load(None, [setting])) == {setting.partition("=")[0]: effect}


def test_what_other_hosts_depend_on_is_fixed():
    conf, changes = (
        "conf/epd-two-hosts.toml",
        ["supervisor.heartbeat_timeout_s=5", "decode.hosts=c"],
    )
    assert list(effects(load(conf), load(conf, changes)).values()) == [Effect.FIXED] * 2


def test_every_rule_names_a_key_or_a_table_so_a_renamed_one_cannot_lose_its_rule():
    assert _EFFECTS.keys() <= {*KEYS, *(key.partition(".")[0] for key in KEYS)}
