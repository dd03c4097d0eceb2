"""An auxiliary process that sends each message back."""

import os
import time


def serve(owner):
    if fault := owner.args(str):
        raise RuntimeError(fault)
    while (gate := os.environ["ECHO_GATE"]) and not os.path.exists(gate):
        time.sleep(0.01)
    owner.ready()
    while True:
        message, began = owner.receive(str), time.monotonic()
        if message == "sleep":
            time.sleep(3600)
        while message == "spin" and time.monotonic() - began < 1.2:
            pass
        owner.send(message)
