import os
import shlex
import subprocess
import sys

import pytest

from conf.keys import SECRET_KEYS
from supervisor.commands.flags.secrets import secret_tail


@pytest.mark.parametrize(
    "secret",
    [
        "--api-key hunter2 hunter3",
        "--api_key=hunter2",
        "--hf-token hunter2",
        "--set='api={key=\"hunter2\"}'",
        "--set=decode.env.HF_TOKEN=hunter2",
        "http://user:hunter2@gateway:8000",
        *(f"--set={key}=user:hunter2@proxy" for key in SECRET_KEYS),
    ],
)
def test_everything_from_a_secret_on_is_hidden(secret):
    tail = shlex.split(f"{secret} -tp 2")
    assert secret_tail(["--port", "9000", *tail]) == tail


def test_a_line_without_secrets_is_left_alone():
    assert secret_tail(["--max-num-batched-tokens", "512", "--tokenizer-mode", "auto"]) == []


@pytest.mark.parametrize("env", [{}, None], ids=["no variables", "the usual variables"])
def test_no_byte_of_a_key_stays_in_the_kernels_copy(env):
    code = (
        "from supervisor.commands.flags.secrets import hide_secrets; hide_secrets(); "
        "import sys; sys.stdout.buffer.write(open('/proc/self/cmdline', 'rb').read())"
    )
    kept = [
        os.fsencode(sys.executable),
        b"-c",
        code.encode(),
        b"--model=/caf\xe9/" + "模型".encode(),
    ]
    shown = subprocess.check_output([*kept, "--api-key", "hunter2" * 50], env=env)
    assert shown.rstrip(b"\0").split(b"\0") == kept
