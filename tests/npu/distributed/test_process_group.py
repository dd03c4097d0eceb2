"""What a group does on cards, whose libraries connect only in the first collective."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from unittest.mock import Mock

import torch.distributed as dist

from npu.distributed.process_group import _process_group


def test_on_cards_no_rank_goes_on_until_the_slowest_has_loaded(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HCCL_NPU_SOCKET_PORT_RANGE": "17000"})
    monkeypatch.setattr(dist, "init_process_group", begin := Mock())
    store, is_waiting = dist.HashStore(), Event()
    watched = Mock(set=store.set, wait=lambda keys: is_waiting.set() or store.wait(keys))
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(_process_group, "npu", watched, 0, 2)
        waited_alone = is_waiting.wait(10) and not begin.called
        _process_group("npu", store, 1, 2)
        first.result()
    assert waited_alone and begin.call_count == 2
    assert sorted(os.environ.values()) == ["17000", "auto"]
