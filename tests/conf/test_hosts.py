from ipaddress import ip_address

import pytest

from conf.hosts import AllowedHosts, check_host_pattern, literal_address

NOT_PUBLIC = """
    127.0.0.1 127.255.0.9 0.0.0.0 0.1.2.3 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1
    169.254.0.7 100.64.0.1 192.0.0.192 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    ::1 :: fe80::1 fe80::1%eth0 fc00::1 fd12::1 fec0::1 ff0e::1 2001:db8::1 2001::1
    ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::127.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1::
"""
PUBLIC = "8.8.8.8 172.32.0.1 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::8.8.8.8 2002:808:808::"


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_an_address_that_is_not_public_is_refused_by_default(address):
    assert not AllowedHosts([]).permits("images.test", ip_address(address))


@pytest.mark.parametrize("address", PUBLIC.split())
def test_a_public_address_needs_no_pattern(address):
    assert AllowedHosts([]).permits("images.test", ip_address(address))


@pytest.mark.parametrize(
    ("pattern", "host", "address", "permitted"),
    [
        ("Images.Test.", "images.test", "10.0.0.1", True),
        ("images.test", "IMAGES.test.", "10.0.0.1", True),
        ("images.test", "a.images.test", "10.0.0.1", False),
        ("bücher.test", "xn--bcher-kva.test", "10.0.0.1", True),
        ("*.corp.test", "a.b.corp.test", "10.0.0.1", True),
        ("*.corp.test", "corp.test", "10.0.0.1", False),
        ("*.corp.test", "notcorp.test", "10.0.0.1", False),
        ("*.corp.test", "a.corp.test.other.test", "10.0.0.1", False),
        ("10.0.0.1", "any.test", "10.0.0.1", True),
        ("10.0.0.1", "any.test", "10.0.0.2", False),
        ("10.1.2.3/16", "any.test", "10.1.200.1", True),
        ("10.1.0.0/16", "any.test", "::ffff:10.1.0.1", True),
        ("::ffff:10.1.0.0/112", "any.test", "10.1.0.1", True),
        ("10.1.0.0/16", "any.test", "10.2.0.1", False),
        ("[::1]", "any.test", "::1", True),
        ("fd00::/8", "any.test", "fd12::1", True),
        ("localhost", "127.0.0.1", "127.0.0.1", False),
    ],
)
def test_a_pattern_permits_what_it_names_and_no_more(pattern, host, address, permitted):
    assert AllowedHosts([pattern]).permits(host, ip_address(address)) is permitted


@pytest.mark.parametrize(
    "pattern",
    ["", "*", "*.", "a.*.test", "*a.test", "http://a.test", "a.test:80", "a.test/x", "a b", "a..b",
     "10.0.0.0/33", "10.0.0.256", "127.1", "*.0.1", "10.0.*", "[::1]:80"],
)  # fmt: skip
def test_a_pattern_that_could_not_mean_what_it_seems_to_is_refused(pattern):
    with pytest.raises(ValueError, match="is not a host name"):
        check_host_pattern(pattern)


@pytest.mark.parametrize(
    "host", ["127.1", "2130706433", "0x7F000001", "0177.0.0.1", "127.0.0.1.", "::ffff:7f00:1"]
)
def test_an_address_is_read_in_any_spelling(host):
    assert literal_address(host) == ip_address("127.0.0.1")


def test_a_name_made_of_hex_digits_is_still_a_name():
    assert literal_address("1.cafe.de") is None
