import subprocess
import sys

TESTS = """
import pytest
from supervisor.drill.server import Server

def ended(module):
    with Server(module=module, wait=False) as server:
        server.process.wait(60)
    return server

@pytest.fixture(scope="session")
def shared():
    return ended("shared_one")

@pytest.fixture
def through_another(shared):
    pass

def test_passes(shared):
    ended("unrelated_one")

def test_fails(through_another):
    ended("own_one")
    assert False
"""


def test_a_failure_shows_the_logs_of_the_tests_own_servers_and_its_fixtures(tmp_path):
    (file := tmp_path / "test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "tests.server_logs", file]
    report = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "1 failed, 1 passed" in report
    assert "No module named shared_one" in report
    assert "No module named own_one" in report
    assert "No module named unrelated_one" not in report
