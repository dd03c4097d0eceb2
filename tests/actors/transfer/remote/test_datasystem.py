"""The data system's client, with a worker that a test scripts."""

from unittest.mock import Mock

import pytest

from actors.transfer.remote.backends.base import StoreFault
from conf.schema import TransferConf

pytest.importorskip("yr.datasystem", reason="the extra datasystem is not installed")

from actors.transfer.remote.backends import datasystem

UNKNOWN = RuntimeError("code: [Client and Worker disconnect], msg: [The client id does not exist.]")


def client_of(monkeypatch, *answers):
    """Each connection gives the next answer to a get."""
    workers = [Mock(get=Mock(side_effect=[each])) for each in answers]
    monkeypatch.setattr(datasystem, "_connect", Mock(side_effect=workers))
    monkeypatch.setattr(datasystem.os, "environ", {})
    return datasystem.Client(TransferConf(backend="datasystem", address="127.0.0.1:1"), 1)


def test_a_client_that_a_restarted_worker_does_not_know_connects_again(monkeypatch):
    assert client_of(monkeypatch, UNKNOWN, [b"data"]).get(["key"]) == [b"data"]


def test_it_connects_again_only_once_for_a_call(monkeypatch):
    with pytest.raises(StoreFault, match="does not exist"):
        client_of(monkeypatch, UNKNOWN, UNKNOWN).get(["key"])
