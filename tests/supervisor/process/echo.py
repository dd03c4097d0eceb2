"""An auxiliary process that sends each message back."""

import time


def serve(owner):
    if fault := owner.args(str):
        raise RuntimeError(fault)
    owner.ready()
    while True:
        message, began = owner.receive(str), time.monotonic()
        if message == "sleep":
            time.sleep(3600)
        while message == "spin" and time.monotonic() - began < 1.2:
            pass
        owner.send(message)
