"""A pytest plugin: the report of a failed test ends with the logs of the servers that it used."""

import pytest

from supervisor.drill.server import Server

_TAIL_LINES = 200
_LINE_CHARACTERS = 500

_started = []
_of_fixture = {}


def pytest_configure(config):
    enter = Server.__enter__

    def note_and_enter(server):
        _started.append(server)
        return enter(server)

    Server.__enter__ = note_and_enter
    config.add_cleanup(lambda: setattr(Server, "__enter__", enter))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    _started.clear()


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    earlier = len(_started)
    try:
        return (yield)
    finally:
        _of_fixture[fixturedef.argname] = _started[earlier:]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        shared = [server for name in item.fixturenames for server in _of_fixture.get(name, ())]
        for server in dict.fromkeys([*shared, *_started]):
            lines = (line[:_LINE_CHARACTERS] for line in server.log().splitlines()[-_TAIL_LINES:])
            report.sections.append((f"log of the server at {server.url}", "\n".join(lines)))
    return report
