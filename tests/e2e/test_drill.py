"""The drill as an operator runs it. Its seconds are not asserted here."""

import re
import subprocess
import sys

import pytest

from bench.checkpoints.builders import llama3
from supervisor.drill.client import Outcome
from supervisor.drill.runner import DrillRunner, Plan
from supervisor.drill.traffic import Traffic

pytestmark = pytest.mark.heavy

TIMEOUTS_S = dict.fromkeys(("api", "transfer", "keeper", "encoder", "prefill", "decode"), (60, 60))


def drill(*flags, cwd=None):
    command = [sys.executable, "-m", "supervisor", "drill", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=cwd)


def rows(output):
    lines = [line.strip("|").split("|") for line in output.splitlines() if line.startswith("|")]
    return {cells[0].strip(): [cell.strip() for cell in cells[1:]] for cells in lines}


def test_it_injects_faults_into_every_actor_of_a_conf_whatever_that_says_of_ports_keys_and_restarts(
    tmp_path,
):
    (tmp_path / "model").mkdir()
    # Large enough that a long prompt is still being prefilled when the fault comes.
    llama3(tmp_path / "model", num_hidden_layers=8, intermediate_size=4096)
    (tmp_path / "mine.toml").write_text(
        """
        model = { name = "./model", dtype = "float32", max_len = 4096 }
        api = { port = 1, key = "secret", tls_cert = "absent.pem", max_output_tokens = 1 }
        admin = { port = 2 }
        log = { incident_dir = "incidents" }
        supervisor = { max_restarts = 0, on_hang = "report" }
        router = { on_failure = "resume" }
        decode = { replicas = 2, kv_cache_mb = 6 }
        """.replace("    ", "")
    )
    done = drill("--conf", "mine.toml", "--only", "context", "SIGKILL", "nan", cwd=tmp_path)
    table = rows(done.stdout)
    actors = ["api-0", "transfer-0", "keeper-0", "prefill-0", "decode-0", "decode-1"]
    assert table["fault"][:6] == actors, done
    for cell in table["SIGKILL"][:6]:
        assert re.fullmatch(r"[\d.]+ \+ [\d.]+ \([\d.]+\)", cell), done.stdout
    assert [bool(cell) for cell in table["nan"][:6]] == [False] * 3 + [True] * 3
    (context,) = [cells for name, cells in table.items() if name.startswith("a prompt of")]
    assert context[2:] == ["0"] * 4
    assert table["SIGKILL"][-2:] == table["nan"][-2:] == ["0", "0"]
    *verdict, _machine = done.stdout.rpartition("|")[2].strip().splitlines()
    if done.returncode == 0:
        assert verdict == ["Every bound held."]
    else:
        assert done.returncode == 1 and all(" took " in line for line in verdict), done
    assert not (tmp_path / "incidents").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--conf", "absent.toml"], "cannot read absent.toml"),
        (["--model", "./absent"], "there is no folder ./absent"),
        (["--rounds", "0"], "'0' is not a whole number"),
        (["--load-s", "nan"], "'nan' is not a number of seconds"),
        (["--only", "famine"], "invalid choice"),
    ],
)
def test_what_cannot_be_drilled_is_refused_with_its_cause(flags, words):
    done = drill(*flags)
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr


async def test_it_reports_wrong_answers_silent_losses_and_slow_restarts(tiny, monkeypatch, capsys):
    learn = Traffic.learn

    async def learn_wrongly(traffic, questions):
        await learn(traffic, questions)
        for question in questions:
            question.known = Outcome(text="not this")
        traffic.patience_s = 60

    async def lose_one(traffic, max_len):
        patience_s, traffic.patience_s = traffic.patience_s, 0
        call = traffic.ask(traffic.question(8, 8))
        traffic.patience_s = patience_s
        await call.end()
        return "a loss"

    monkeypatch.setattr(Traffic, "learn", learn_wrongly)
    monkeypatch.setattr("supervisor.drill.runner.LOAD_TESTS", {"loss": lose_one})
    with tiny("model.max_len=4096", "prefill.replicas=0") as server:
        course = DrillRunner(server, Plan(("loss", "SIGKILL"), 1, 0.25, TIMEOUTS_S, load_s=-3))
        await course.run()
    silent, wrong = map(int, rows(capsys.readouterr().out)["a loss"][-2:])
    assert silent == 1 and wrong >= 1
    for words in ("was lost in silence", "and not 'not this'", "decode-0: the restart took"):
        assert any(words in problem for problem in course.problems)
