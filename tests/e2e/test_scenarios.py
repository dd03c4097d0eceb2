"""The short forms of the scenarios other than the soak, and that their checks can fail."""

import asyncio
import socket
from pathlib import Path

import pytest

from bench.hosts.ray_cluster import RayCluster
from bench.hosts.stores import Store
from bench.load import Report
from bench.scenarios import image_crowd, schema_crowd
from bench.scenarios.__main__ import main
from bench.scenarios.probe import Probe
from bench.scenarios.questions import Question, about_photos, about_signs
from supervisor.drill.client import LoadError, Outcome

pytestmark = pytest.mark.heavy

NO_HOSTS = RayCluster.obstacle() or Store.obstacle("datasystem")
HAS_AVX2 = "avx2" in Path("/proc/cpuinfo").read_text()


@pytest.mark.skipif(bool(NO_HOSTS), reason=str(NO_HOSTS))
def test_a_crowd_of_images_on_two_hosts_is_answered_as_each_is_alone():
    assert main(["s2", "--short"]) == 0


def test_a_hung_rank_is_named_and_its_group_heals_and_gives_the_same_answer():
    assert main(["s3", "--short"]) == 0


def test_schema_requests_that_fill_a_gptq_models_cache_all_end_valid():
    assert main(["s4", "--short"]) == 0


def test_steps_that_outlast_every_time_out_restart_nothing():
    assert main(["s5", "--short", *([] if HAS_AVX2 else ["--set", "model.kernels=auto"])]) == 0


def test_a_server_that_cannot_start_is_a_problem(capsys):
    assert main(["s5", "--model", "./absent"]) == 1
    out = capsys.readouterr().out
    assert out.startswith("PROBLEM: the server exited with status 2")
    assert "there is no folder ./absent" in out


@pytest.mark.parametrize(
    ("crowd", "alone", "problems"),
    [
        ("A b", "A b", []),
        ("A c", "A b", ["1 answers were right at once, and 2", "'c' in the crowd, and 'b' alone"]),
        ("A b.", "A b", ["'b.' in the crowd, and 'b' alone"]),
        ("c d", "c d", ["read nothing rightly"]),
        ("a a", "a a", ["the same answer"]),
    ],
)
def test_a_crowds_answers_must_be_the_lone_ones_and_must_tell_the_images_apart(
    crowd, alone, problems
):
    questions = [Question(b"", "image/png", "What?", truth) for truth in "ab"]
    reports = [Report([Outcome(text=t) for t in texts.split()], 1) for texts in (crowd, alone)]
    found = image_crowd.judge(questions, *reports, reads=True)
    assert all(words in each for words, each in zip(problems, found, strict=True))


@pytest.mark.parametrize(
    ("answer", "right"), [(" It says 32,500 KG.", True), ("132,500 kg", False), ("", False)]
)
def test_an_answer_is_right_if_it_has_the_truth_as_whole_words(answer, right):
    assert Question(b"", "image/png", "What?", "32,500 kg").is_answered_by(answer) is right


def test_the_signs_all_differ_and_are_the_same_in_every_run():
    assert len({question.image for question in about_signs(16)}) == 16
    assert about_signs(16) == about_signs(16)


def test_a_folder_of_photos_is_read_or_its_flaw_is_named(tmp_path):
    with pytest.raises(LoadError, match=r"questions\.csv"):
        about_photos(tmp_path)
    (tmp_path / "a.png").write_bytes(b"image")
    (tmp_path / "questions.csv").write_text("file,question\na.png,What?\n")
    with pytest.raises(LoadError, match="has no column 'answer'"):
        about_photos(tmp_path)
    (tmp_path / "questions.csv").write_text('file,question,answer\na.png,What?,"1,5"\n')
    assert about_photos(tmp_path) == [Question(b"image", "image/png", "What?", "1,5")]


@pytest.mark.parametrize(
    ("text", "finish_reason", "flaw"),
    [
        ('{\n    "a": "\\"         "}', "stop", None),
        ('{"a": ""}', "length", "ran on"),
        ('{\n     "a": ""}', "stop", "6 blanks"),
        ('{"a": ', "stop", "not JSON"),
        ("{}", "stop", "breaks its schema"),
    ],
)
def test_each_flaw_of_a_schemas_answer_is_found(text, finish_reason, flaw):
    found = schema_crowd.flaw(Outcome(text=text, finish_reason=finish_reason), {"required": ["a"]})
    assert found is None if flaw is None else flaw in found


async def test_a_probe_reports_a_wrong_status_and_a_closed_port():
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
            for end, words in ((server.sockets[0], "gave 503"), (closed, "ConnectorError")):
                async with Probe(f"http://127.0.0.1:{end.getsockname()[1]}/health", 200) as probe:
                    pass
                [problem] = probe.problems()
                assert words in problem
