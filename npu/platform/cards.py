"""What the driver says of this host's cards. Free of torch.

A `device` is a kind and an index among the visible cards, such as "npu:2".
"""

import os
import re
import subprocess
from pathlib import Path

from npu.platform.kinds import KINDS

_COMMAND_TIMEOUT_S = 10
_LOG_TAIL_BYTES = 16 << 10
_PCI_ADDRESS = re.compile(r"([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])\b", re.IGNORECASE)


def present(kind: str, root: Path = Path("/")) -> list[str]:
    """The physical ids of the cards that have a device file here."""
    names = (file.name for file in (root / "dev").glob(KINDS[kind].files))
    return sorted((re.sub(r"\D", "", name) for name in names), key=int)


def physical_id(device: str, root: Path = Path("/")) -> str:
    """What the vendor's tool calls the card."""
    kind, _, index = device.partition(":")
    visible = os.environ.get(KINDS[kind].visible, "").replace(",", " ").split()
    card = visible[int(index)] if int(index) < len(visible) else index
    # A container that is given cards 4 and 5 has only their files, and numbers them 0 and 1.
    files = present(kind, root) if KINDS[kind].ids_survive_containers else []
    return files[int(card)] if card.isdigit() and int(card) < len(files) else card


def health_line(device: str) -> str:
    """The card's health, or why the vendor's tool cannot say. Blocks for up to 10 s."""
    kind = device.partition(":")[0]
    try:
        lines = _ask(KINDS[kind].health, device).splitlines()
    except OSError as error:
        return f"health unknown: {error}"
    health = [line for line in lines if line.strip().startswith("Health")]
    return " ".join(" ".join(health[:1] or lines).split())[:200]


def log_tail(device: str, pid: int) -> str:
    """The end of the log that the device's runtime kept for a process, if there is one."""
    if (logs := KINDS[device.partition(":")[0]].logs) is None:
        return ""
    variable, default, pattern = logs
    folder = Path(os.path.expanduser(os.environ.get(variable) or default))
    try:
        if not (files := sorted(folder.glob(pattern.format(pid=pid)))):
            return ""
        with files[-1].open("rb") as file:  # their names end with the time
            file.seek(max(file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
            return file.read(_LOG_TAIL_BYTES).decode(errors="replace")
    except OSError as error:
        return f"its log cannot be read: {error}"


def nearby_cpus(device: str, root: Path = Path("/")) -> set[int]:
    """The CPUs of the card's NUMA node. Raises OSError if they cannot be determined."""
    answer = _ask(KINDS[device.partition(":")[0]].board, device)
    if (address := _PCI_ADDRESS.search(answer)) is None:
        raise OSError(f"no PCI address in {answer[:200]!r}")
    listed = (root / "sys/bus/pci/devices" / address[1].lower() / "local_cpulist").read_text()
    spans = re.findall(r"(\d+)(?:-(\d+))?", listed)
    return {cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1)}


def _ask(command: str, device: str) -> str:
    words = [word.format(physical_id(device)) for word in command.split()]
    process = subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        output = process.communicate(timeout=_COMMAND_TIMEOUT_S)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        process.kill()  # do not wait: a process stuck in the driver may survive this
        raise OSError(f"{words[0]} gave no answer in {_COMMAND_TIMEOUT_S} s") from None
    if process.returncode:
        raise OSError(f"{words[0]} exited with {process.returncode}: {' '.join(output.split())}")
    return output
