"""Every process logs to the standard error that it inherited, under its actor's name."""

import logging

_OURS = ("actors", "conf", "npu", "supervisor")


def configure(actor: str) -> None:
    logging.basicConfig(
        format=f"%(asctime)s.%(msecs)03d %(levelname)-7s {actor:<10} %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=logging.WARNING,
        force=True,
    )
    for package in _OURS:
        logging.getLogger(package).setLevel(logging.INFO)
