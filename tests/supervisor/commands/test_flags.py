import importlib.metadata
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from conf.loader import ConfError, load
from supervisor.__main__ import _parser
from supervisor.commands.flags.settings import load_conf
from supervisor.commands.flags.vllm import FLAGS, parse_flags

ROOT = Path(__file__).parents[3]


def conf_of(line):
    return load_conf(parse_flags(_parser(), shlex.split(line)))


@pytest.mark.parametrize(
    ("line", "overrides"),
    [
        ("--model org/name", ["model.name=org/name"]),
        (
            "--model '[1]' --served-model-name a b",
            ['model.name="[1]"', 'model.served_name=["a", "b"]'],
        ),
        (r"""--model 'C:\模型 "x"'""", [r"""model.name='C:\模型 "x"'"""]),
        ("--host :: --port=9000", ["api.host=::", "api.port=9000"]),
        ("--api-key 123 a_b", ['api.key=["123", "a_b"]']),
        ("--dtype half", ["model.dtype=float16"]),
        ("--dtype bfloat16", ["model.dtype=bfloat16"]),
        ("--max-model-len 20000", ["model.max_len=20000"]),
        ("--max_model_len=25.6k", ["model.max_len=25600"]),
        ("--max-num-batched-tokens 8K", ["engine.max_batch_tokens=8192"]),
        ("-tp 4", ["prefill.tensor_parallel=4", "decode.tensor_parallel=4"]),
        ("--gpu-memory-utilization 0.8", ["memory.fraction=0.8"]),
        ("--max-num-seqs 8 --seed 0", ["engine.max_sequences=8", "api.seed=0"]),
        ("--set engine.graphs=true --enforce-eager", ["engine.graphs=false"]),
        ("--no-enable-prefix-caching", ["engine.prefix_cache=false"]),
        ("--set engine.prefix_cache=false --enable-prefix-caching", []),
        ("""--limit-mm-per-prompt '{"image": 4, "video": 0}'""", ["api.max_images=4"]),
        ("""--limit-mm-per-prompt '{"image": {"count": 2}}'""", ["api.max_images=2"]),
        ("--limit-mm-per-prompt video=0,image=0", ["api.max_images=0"]),
        ("--chat-template my_own.jinja", ["model.chat_template=my_own.jinja"]),
        ("--tensor-parallel-size 2 --set prefill.tensor_parallel=1", ["decode.tensor_parallel=2"]),
    ],
)
def test_a_flag_of_vllm_means_its_conf_key(line, overrides):
    assert conf_of(line) == load(None, overrides)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--max-model-len 1.5", "--max-model-len: '1.5' is not a count"),
        ("--limit-mm-per-prompt '{image: 4}'", "gives no count of images"),
        ("--limit-mm-per-prompt video=1", "gives no count of images"),
        ("--port http", "--port"),
        ("--ssl-certfile a.pem", "use --set api.tls_cert=FILE"),
        ("--trust_remote_code", "unknown flag --trust-remote-code; drop it"),
        ("--apikey=sesame", "unknown flag --apikey;"),
        ("serve org/name", "--model"),
    ],
)
def test_a_flag_that_cannot_be_honoured_exits_2_and_says_why(line, words, capsys):
    with pytest.raises(SystemExit) as exit:
        conf_of(line)
    printed = capsys.readouterr().err
    assert (exit.value.code, words in printed, "sesame" in printed) == (2, True, False), printed


def test_a_flags_value_is_checked_like_its_keys():
    with pytest.raises(ConfError, match=r"memory\.fraction must be"):
        conf_of("--gpu-memory-utilization 90")


def test_the_manual_lists_every_flag_with_its_keys():
    rows = re.findall(r"^\| (`-.*?) \| (.*?) \|", (ROOT / "docs/migrating.md").read_text(), re.M)
    keys = {name: cell for names, cell in rows for name in re.findall(r"`(-[\w-]+)", names)}
    for flag in FLAGS:
        for name in flag.names.split():
            assert all(key in keys[name] for key in flag.key.split())


def test_version_prints_the_installed_one():
    printed = subprocess.check_output([sys.executable, "-m", "supervisor", "--version"], text=True)
    assert printed == f"vigil {importlib.metadata.version('vigil-serve')}\n"
