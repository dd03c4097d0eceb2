import errno
import os

import pytest

from supervisor.ipc.memfd import memfd_create


def test_a_memfd_needs_no_support_from_python_and_is_not_inherited(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with os.fdopen(memfd_create("arena"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:arena (deleted)"
        assert not os.get_inheritable(file.fileno())


def test_a_refusal_is_an_os_error():
    with pytest.raises(OSError) as caught:
        memfd_create("long" * 100)
    assert caught.value.errno == errno.EINVAL
