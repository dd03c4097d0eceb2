import json
import os
import socket

import pytest

from bench.hosts.namespaces import Network

pytestmark = pytest.mark.skipif(bool(Network.obstacle()), reason=str(Network.obstacle()))


@pytest.fixture(params=[False, True], ids=["ipv4", "ipv6"])
def network(request):
    with Network("a", "b", ipv6=request.param) as network:
        yield network


def endpoint(host):
    with host.entered():
        family = socket.AF_INET6 if ":" in host.address else socket.AF_INET
        sock = socket.socket(family, socket.SOCK_DGRAM)
    sock.bind((host.address, 0))
    sock.settimeout(30)
    return sock


def test_a_host_has_no_route_out(network):
    routes = json.loads(network["a"].ip("route show table all"))
    assert routes
    assert all("gateway" not in route and route["dst"] != "default" for route in routes)
    links = json.loads(network["a"].ip("link show up"))
    assert {link.get("ifname") for link in links} - {None} == {"lo", "eth0"}


def test_a_drop_loses_one_direction_until_it_is_healed_and_bytes_are_counted(network):
    with endpoint(network["a"]) as a, endpoint(network["b"]) as b:
        network.drop("a", "b")
        a.sendto(b"lost", b.getsockname())
        b.sendto(b"back", a.getsockname())
        assert a.recv(9) == b"back"
        network.heal()
        before = network["b"].traffic()[0]
        a.sendto(bytes(1000), b.getsockname())
        assert b.recv(2000) == bytes(1000)
        assert network["b"].traffic()[0] - before > 1000


def test_a_kill_ends_the_processes_of_one_host_and_not_the_thread_that_is_inside(network):
    doomed, spared = (network[name].start(["sleep", "600"]) for name in "ab")
    home = os.readlink("/proc/thread-self/ns/net")
    with network["a"].entered():
        network["a"].kill()
    assert (doomed.poll(), spared.poll()) == (-9, None)
    assert os.readlink("/proc/thread-self/ns/net") == home
