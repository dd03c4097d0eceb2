import argparse
import os
from functools import partial

import pytest

from conf.loader import ConfError
from conf.reloading import Effect
from supervisor.commands.flags.model import choose_model
from supervisor.commands.flags.settings import add_conf_flags, load_conf
from supervisor.commands.flags.vllm import parse_flags
from supervisor.commands.reloading.release import CommandLine, Release


@pytest.fixture
def started(tiny_model):
    def start(*words):
        add_conf_flags(parser := argparse.ArgumentParser())
        words = [*words, "--model", str(tiny_model), "--device", "cpu"]
        parse = partial(parse_flags, parser, words)
        conf = load_conf(flags := parse())
        release = Release.of(conf, *choose_model(conf, [], for_plan=False))
        return release, CommandLine(flags, parse)

    return start


def test_vllms_config_file_is_read_again_and_the_command_line_still_wins(started, tmp_path):
    (file := tmp_path / "vllm.yaml").write_text("max-num-seqs: 8\napi-key: old\n")
    release, line = started("--config", str(file), "--max-num-seqs", "4")
    file.write_text("max-num-seqs: 16\napi-key: new\n")
    assert release.differences(release.read_again(line)) == {"api.key": Effect.API}
    file.write_text("api-key: [")
    with pytest.raises(ConfError, match="--config"):
        release.read_again(line)


@pytest.mark.parametrize(
    ("flag", "text"), [("--conf", b"api.key='k'"), ("--config", b"api-key: k")]
)
def test_a_conf_from_a_pipe_is_not_taken_for_an_empty_one(started, flag, text):
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb") as pipe:
        pipe.write(text)
        pipe.close()
        release, line = started(flag, f"/dev/fd/{reader}")
        assert release.conf.api.keys == ("k",)
        with pytest.raises(ConfError, match="is not a file, so it cannot be read again"):
            release.read_again(line)
