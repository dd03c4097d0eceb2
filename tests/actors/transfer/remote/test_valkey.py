"""Passwords and TLS, against a real server."""

from contextlib import ExitStack
from pathlib import Path

import pytest
from msgspec.structs import replace

from actors.transfer.remote.backends.base import StoreFault
from bench.hosts.stores import Store
from tests.certificates import certificate

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[4]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    return {
        "own": certificate(folder),
        "other": certificate(folder, "other"),
        "locked": certificate(folder, "locked", passphrase="open sesame"),
        "misnamed": certificate(folder, "misnamed", names="DNS:elsewhere.invalid"),
    }


@pytest.fixture(scope="module")
def stores(files):
    if obstacle := Store.obstacle("valkey"):
        pytest.skip(obstacle)
    with ExitStack() as stack:
        tls = {"plain": None, "tls": files["own"], "misnamed": files["misnamed"]}
        yield {name: stack.enter_context(Store("valkey", tls=tls[name])) for name in tls}


def connect(store, **changes):
    from actors.transfer.remote.backends.valkey import Client

    return Client(replace(store.conf, **changes), timeout_s=1.5)


def works(client):
    data = bytes(range(256)) * 4096
    client.put({"vigil-test": memoryview(data)}, 60)
    [found] = client.get(["vigil-test"])
    client.delete(["vigil-test"])
    return found == data


@pytest.mark.parametrize("kind", ["plain", "tls"])
def test_a_client_logs_in_again_after_the_store_has_restarted(stores, kind):
    client = connect(store := stores[kind])
    assert works(client)
    store.kill()
    store.start()
    assert works(client)


def test_a_user_needs_only_the_rights_that_the_docs_list(stores):
    import valkey

    store, rights = stores["plain"], "on >of-its-own ~vigil-* +ping +set +get +del"
    assert f"`{rights.partition('own ')[2]}`" in (ROOT / "docs/stores.md").read_text()
    with valkey.Valkey(store.ip, store.port, password=store.conf.password) as admin:
        admin.execute_command("ACL", "SETUSER", "vigil", *rights.split())
    assert works(connect(store, username="vigil", password="of-its-own"))


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("plain", {"password": None}, "Authentication required; check transfer.password"),
        ("plain", {"password": "hunter2"}, "invalid username-password pair.*transfer.password"),
        ("plain", {"username": "nobody"}, "transfer.username"),
        ("plain", {"tls": True}, "set transfer.tls = false"),
        ("tls", {"tls": False}, "set transfer.tls = true"),
        ("tls", {"tls_ca": None}, "certificate verify failed.*transfer.tls_ca"),
        ("tls", {"tls_ca": "/absent.pem"}, r"cannot read /absent.pem \(transfer.tls_ca\)"),
        ("tls", {"tls_ca": __file__}, "must be PEM"),
        ("tls", {"tls_cert": None, "tls_key": None}, "demand a certificate"),
        ("tls", "other", "demand a certificate"),
        ("tls", "locked", "no passphrase"),
        ("misnamed", {}, "mismatch.*must name this address"),
    ],
)
def test_a_mistake_is_one_line_with_its_cure_and_no_password(stores, files, kind, changes, words):
    if isinstance(changes, str):
        changes = dict(zip(("tls_cert", "tls_key"), files[changes], strict=True))
    with pytest.raises(StoreFault, match=words) as caught:
        connect(stores[kind], **changes)
    for hidden in ("\n", "hunter2", stores[kind].conf.password):
        assert hidden not in str(caught.value)
