"""Vigil over the stand-in card. It takes the flags of `python -m supervisor`.

The engines, the Ascend back end and the hand-over are the real ones. What needs real values is left
out: the weights, the self-test and the check of the KV cache. So is the encoder.
"""

import dataclasses
import sys
from unittest.mock import patch

from actors.args import EncoderArgs
from actors.messages import Audit, StatusReport, ToEncoder
from supervisor.__main__ import main
from supervisor.ipc.link import Link
from supervisor.ipc.messages import Identity
from supervisor.runtime.actor import Actor
from supervisor.tree.spec import Environment

_ENTRIES = {
    "encoder": "bench.real_size.server:NoEncoder",
    "engine_core": "bench.real_size.engine:TimedLeader",
    "rank": "bench.real_size.engine:TimedFollower",
}


class NoEncoder(Actor):
    args_type = EncoderArgs
    inbox = ToEncoder

    def receive(self, message: ToEncoder, sender: Identity, link: Link) -> None:
        if isinstance(message, Audit):
            link.post(StatusReport([]))


def _forked(environment: Environment, variables: object) -> Environment:
    """Unlike a card's libraries, the stand-in survives a fork. So the ranks share their imports."""
    imports = (*environment.preload, "torch._dynamo")  # meta tensors need it
    return dataclasses.replace(environment, preload=imports, spawn=False)


if __name__ == "__main__":
    with patch.dict("actors.topology._ENTRIES", _ENTRIES), patch("actors.topology._with", _forked):
        sys.exit(main())
