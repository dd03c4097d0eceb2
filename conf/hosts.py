"""Hosts as a conf spells them, and which of them an image URL may reach."""

import re
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
_Network = IPv4Network | IPv6Network

_NAME = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# A last label that is a number makes the whole host an IPv4 address, to browsers and to libc.
_NUMERIC = re.compile(r"([0-9a-fx]+\.)*([0-9]+|0x[0-9a-f]*)")
_MAPPED = IPv6Network("::ffff:0:0/96")
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Reserved for protocols, but global to `ipaddress` before Python 3.11.10.
_PROTOCOL_ASSIGNMENTS = IPv4Network("192.0.0.0/24")


class AllowedHosts:
    """Raises ValueError for a pattern that `check_host_pattern` refuses."""

    def __init__(self, patterns: Sequence[str]) -> None:
        parsed = [_parse(pattern) for pattern in patterns]
        self._names = {each for each in parsed if isinstance(each, str)}
        self._suffixes = tuple(name[1:] for name in self._names if name.startswith("*."))
        self._networks = [each for each in parsed if not isinstance(each, str)]

    def permits(self, host: str, address: Address) -> bool:
        """Whether to connect to `address`, which a URL's `host` (in ASCII) resolved to."""
        address, name = _unmapped(address), host.lower().removesuffix(".")
        return (
            is_public(address)
            or any(address in network for network in self._networks)
            or name in self._names
            or name.endswith(self._suffixes)
        )


def check_host_pattern(pattern: str) -> None:
    """Raises ValueError unless it is a name, `*.suffix`, an address or a CIDR."""
    _parse(pattern)


def split_address(address: str) -> tuple[str, int]:
    """`host:port` or `[IPv6]:port`, as a host with no brackets and a port. Raises ValueError."""
    parts = re.fullmatch(r"(?:\[([^\s/@]*:[^\s/@]*)\]|([\w.-]+)):([0-9]{1,5})", address)
    if parts is None or not 0 < int(parts[3]) < 2**16:
        raise ValueError("write host:port with no scheme, as in 10.0.0.5:6379 or [fd00::5]:6379")
    return parts[1] or parts[2], int(parts[3])


def is_loopback(host: str) -> bool:
    """Judges `host` by its spelling alone, since what a name resolves to can change."""
    try:
        address = literal_address(host)
    except ValueError:
        return False
    return address.is_loopback if address else host.lower().removesuffix(".") == "localhost"


def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not (address.is_multicast or address in _PROTOCOL_ASSIGNMENTS)
    # These are delivered to the IPv4 address inside them.
    if address in _MAPPED or address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    if address.sixtofour is not None:
        return is_public(address.sixtofour)
    return address in _GLOBAL_UNICAST and address.is_global


def literal_address(host: str) -> Address | None:
    """The address that `host` spells, even as 127.1 or 0x7f000001. None for a name.

    Raises ValueError for what is neither, such as 256.0.0.1.
    """
    if ":" in host:
        return _unmapped(ip_address(host))
    digits = host.lower().removesuffix(".")
    if not _NUMERIC.fullmatch(digits):
        return None
    try:
        return IPv4Address(socket.inet_aton(digits))
    except OSError:
        raise ValueError(f"{host} is not an IPv4 address") from None


def _unmapped(address: Address) -> Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _parse(pattern: str) -> str | _Network:
    try:
        network = ip_network(re.sub(r"^\[(.*:.*)\]$", r"\1", pattern), strict=False)
    except ValueError:
        return _parse_name(pattern)
    if isinstance(network, IPv6Network) and network.subnet_of(_MAPPED):
        return IPv4Network((network.network_address.packed[-4:], network.prefixlen - 96))
    return network


def _parse_name(pattern: str) -> str:
    try:
        name = pattern.encode("idna").decode().lower().removesuffix(".")
    except UnicodeError:
        name = ""
    if not _NAME.fullmatch(name) or _NUMERIC.fullmatch(name.removeprefix("*.")):
        raise ValueError(
            f"{pattern!r} is not a host name, *.suffix, IP address or CIDR; "
            "write it with no scheme, port or path, as in images.internal or 10.0.0.0/8"
        )
    return name


def overlap(one: str, other: str) -> bool:
    """Whether listeners on these two hosts need different ports."""
    hosts = {host.replace("localhost", "127.0.0.1") for host in (one, other)}
    return len(hosts) == 1 or not hosts.isdisjoint({"0.0.0.0", "::"})
