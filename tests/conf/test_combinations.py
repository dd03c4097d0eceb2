import tomllib

import pytest

from conf.hosts import split_address
from conf.loader import ConfError, load, render

STORE = ["transfer.backend=valkey", "transfer.address=10.0.0.5:6379"]
RAY = ["cluster.ray_address=[fd00::1]:6380"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["admin.host=0.0.0.0"], "set admin.key"),
        (["admin.host=::"], "set admin.key"),
        (["admin.host=localhost.example.com"], "set admin.key"),
        (["api.tls_key=key.pem"], "api.tls_cert is not"),
        (["admin.tls_key=key.pem"], "admin.tls_cert is not"),
        (["decode.replicas=2", "decode.devices=[[0]]"], "cards for 1 of the 2 replicas"),
        (["encoder.devices=[[0, 1]]"], "it needs one card"),
        (["decode.tensor_parallel=2", "decode.devices=[[0]]"], "needs 2 different cards"),
        (["decode.tensor_parallel=2", "decode.devices=[[1, 1]]"], "needs 2 different cards"),
        (["decode.devices=[0, 1]"], "a list of card numbers for each replica"),
        ([*STORE, "transfer.tls_ca=ca.pem"], "transfer.tls must be true"),
        ([*STORE, "transfer.tls=true", "transfer.tls_key=a.key"], "transfer.tls_cert is not"),
        ([*STORE, "transfer.username=vigil"], "set transfer.password"),
        ([*STORE, "transfer.backend=datasystem", "transfer.tls=true"], "no password and no TLS"),
        (["transfer.backend=valkey"], "transfer.address must give"),
        (["transfer.address=10.0.0.5:6379"], "transfer.backend must be"),
        ([*STORE, "transfer.address=redis://10.0.0.5:6379"], "transfer.address: write host:port"),
        ([*STORE, "transfer.address=fd00::5:6379"], "transfer.address: write host:port"),
        (["cluster.ray_address=head:70000"], "cluster.ray_address: write host:port"),
        ([*STORE, "decode.hosts=b"], "cluster.ray_address must name"),
        ([*RAY, "decode.hosts=b"], "shared memory does not reach another host"),
        (["decode.env.A-B=1"], "'A-B' is not the name of an environment variable"),
        (["decode.env={A = true}"], "decode.env must be a table of strings"),
        (['decode.env.A="\\u0000"'], "decode.env must be a table of strings"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(overrides, words):
    with pytest.raises(ConfError) as refusal:
        load(None, overrides)
    assert words in str(refusal.value)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "::1", "[::1]"])
def test_the_admin_port_needs_no_key_on_loopback(host):
    assert load(None, [f"admin.host={host}"]).admin.key is None


def test_the_admin_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("VIGIL_ADMIN_KEY", "sesame")
    conf = load(None, ["admin.host=0.0.0.0"])
    assert conf.admin.key == "sesame"
    assert "sesame" not in render(conf)


def test_two_hosts_need_ray_and_a_store():
    conf = load(None, [*STORE, *RAY, "decode.hosts=b"])
    assert conf.decode.hosts == ["b"]
    assert split_address(conf.cluster.ray_address) == ("fd00::1", 6380)
    assert split_address(conf.transfer.address) == ("10.0.0.5", 6379)


def test_a_stages_variables_are_strings_however_they_are_written():
    overrides = ["decode.env={A = 200}", "decode.env.B=true", "decode.env.C=0,1", "decode.env.D="]
    assert load(None, overrides).decode.env == {"A": "200", "B": "true", "C": "0,1", "D": ""}


def test_a_variable_that_is_named_like_a_secret_is_not_printed():
    conf = load(None, ["decode.env.HF_TOKEN=sesame", "decode.env.TOKENIZERS_PARALLELISM=false"])
    printed = tomllib.loads(render(conf))["decode"]["env"]
    assert printed == {"HF_TOKEN": "(set, not shown)", "TOKENIZERS_PARALLELISM": "false"}
