import importlib.metadata
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from conf.loader import ConfError, load
from supervisor.__main__ import _parser
from supervisor.commands.flags.equivalents import EQUIVALENTS
from supervisor.commands.flags.settings import load_conf, log_ignored, missing_extras
from supervisor.commands.flags.unsupported import IGNORED, REFUSALS
from supervisor.commands.flags.vllm import ARITIES, parse_flags

ROOT = Path(__file__).parents[3]


def flags_of(line):
    return parse_flags(_parser(), shlex.split(line), takes_model=True)


def conf_of(line):
    return load_conf(flags_of(line))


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
        (
            """--limit-mm-per-prompt '{"image": 4, "video": 0}'""",
            ["api.max_images=4", "api.max_videos=0"],
        ),
        ("""--limit-mm-per-prompt '{"image": {"count": 2}}'""", ["api.max_images=2"]),
        ("--limit-mm-per-prompt video=1,image=0", ["api.max_images=0", "api.max_videos=1"]),
        (
            """--media-io-kwargs '{"video": {"num_frames": 8, "fps": 0.5}}'""",
            ["api.video_frames=8", "api.video_fps=0.5"],
        ),
        ("--media-io-kwargs.video.num_frames -1", []),
        ("--chat-template my_own.jinja", ["model.chat_template=my_own.jinja"]),
        ("--tensor-parallel-size 2 --set prefill.tensor_parallel=1", ["decode.tensor_parallel=2"]),
        ("org/name --served-model-name a", ["model.name=org/name", "model.served_name=['a']"]),
        ("--enforce-eager org/name", ["model.name=org/name", "engine.graphs=false"]),
        ("--enforce-eager --no-enforce-eager", []),
        ("--gpu-memory-util .5 -dp=2", ["memory.fraction=0.5", "decode.replicas=2"]),
        ("--port 8001", ["api.port=8001", "admin.port=9001"]),
        ("--set admin.port=7 --port 8001", ["api.port=8001", "admin.port=7"]),
        ("--host 0.0.0.0 --port 8001", ["api.host=0.0.0.0", "api.port=8001", "admin.port=9001"]),
        ("--host 127.0.0.2 --port 8001", ["api.host=127.0.0.2", "api.port=8001"]),
        ("--port 8001 --port 8002", ["api.port=8002"]),
        (
            "--override-generation-config.max_new_tokens 9",
            ["model.sampling.max_new_tokens=9", "api.max_output_tokens=9"],
        ),
        (
            "--otlp-traces-endpoint http://collector:4317/v1/traces",
            ["tracing.otlp_endpoint=http://collector:4317/v1/traces"],
        ),
        ("--max-model-len auto", ["model.max_len=auto"]),
        ("--max-model-len -1", ["model.max_len=auto"]),
        ("--quantization ascend", ["model.quantization=int8"]),
        (
            "--limit-mm-per-prompt.image 2 --limit_mm_per_prompt.video=0",
            ["api.max_images=2", "api.max_videos=0"],
        ),
        ("--language-model-only", ["api.max_images=0"]),
        (
            """-sc '{"method": "ngram", "num_speculative_tokens": 40, "prompt_lookup_min": 3}'""",
            ["speculation={method = 'ngram', max_tokens = 15, min_match = 3}"],
        ),
        (
            """--speculative-config '{"model": "org/small", "num_speculative_tokens": 5}'""",
            ["speculation={method = 'draft', model = 'org/small', max_tokens = 5}"],
        ),
        (
            "--speculative_config.method qwen3_5_mtp --speculative-config.enforce_eager true",
            ["speculation.method=mtp"],
        ),
        (
            "--speculative-model [ngram] --num-speculative-tokens 4",
            ["speculation={method = 'ngram', max_tokens = 4}"],
        ),
        ("--speculative-config.model org/head --speculative-config.method eagle3", []),
        ("--spec-model org/Qwen3-8B-EAGLE3", []),
        (
            """--mm-processor-kwargs '{"min_pixels": 1}' --mm-processor-kwargs.max_pixels 9""",
            ["model.processor={min_pixels = 1, max_pixels = 9}"],
        ),
        (
            """--hf-overrides '{"a": {"b": [1, "x"], "c": null}}' --rope-theta 1e6""",
            ['model.config_overrides={a = {b = [1, "x"], c = {}}, rope_theta = 1e6}'],
        ),
        (
            "--generation-config vllm --override-generation-config.top_p 0.5",
            ["model.generation_config=none", "model.sampling.top_p=0.5"],
        ),
        ("""--allowed-origins '["*"]'""", ["api.cors_origins=*"]),
        ("--ssl-certfile a.pem --ssl-keyfile b.pem", ["api.tls_cert=a.pem", "api.tls_key=b.pem"]),
        (
            "--kv-cache-memory-bytes 1G -tp 2 --set prefill.tensor_parallel=1",
            ["engine.kv_cache_mb=2048", "decode.tensor_parallel=2"],
        ),
    ],
)
def test_a_flag_of_vllm_means_its_conf_key(line, overrides):
    assert conf_of(line) == load(None, overrides)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--max-model-len 1.5", "--max-model-len: '1.5' is not a count"),
        ("--limit-mm-per-prompt '{image: 4}'", "takes a JSON object"),
        ("--media-io-kwargs.video.backend opencv", "only `fps` and `num_frames`"),
        ("--port http", "--port: 'http' is not a number"),
        ("--port --seed 1", "--port: it needs a value"),
        ("--enforce-eager=false", "takes no value"),
        ("--spec-method ngram --spec-tokens many", "'many', which is not a count"),
        ("--spec-method draft_model", "speculation.model must name the draft model"),
        ("--apikey=sesame", "unknown flag --apikey; did you mean --api-key?"),
        ("--apikey sesame", "unknown flag --apikey;"),
        ("org/name sesame", "an argument follows no flag"),
        ("--hf-token sesame", "set HF_TOKEN"),
        ("-q fp8", "Vigil has no 'fp8'"),
        ("org/name --tokenizer other/name", "copy those files"),
        ("--ssl-cert-reqs 2", "reverse proxy"),
        ("--allowed-media-domains a.example b.example", "api.media_proxy"),
        ("--kv-transfer-config.kv_role kv_producer", "prefill.replicas"),
        ("--otlp-traces-endpoint grpc://collector:4317", "over HTTP, not gRPC"),
        ("--otlp-traces-endpoint http://me:sesame@collector", "OTEL_EXPORTER_OTLP_HEADERS"),
        ("--otlp-traces-endpoint http://collector:4317", "port 4318"),
        ("-dp 4 -dpl 2", "decode.hosts"),
        ("--config absent.yaml", "cannot read absent.yaml"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_its_cure_and_no_secret(line, words):
    with pytest.raises(ConfError) as refusal:
        conf_of(line)
    message = str(refusal.value)
    assert words in message and "sesame" not in message and "things" not in message


def test_one_message_has_everything_that_must_change():
    line = "m --enable-lora -pp 2 --lora-modules a=b c=d --frobnicate 1 --swap-space 4 --seed -5"
    with pytest.raises(ConfError) as refusal:
        conf_of(line)
    assert re.fullmatch(
        r"4 things must change: \(1\) --enable-lora, --lora-modules: Vigil has no LoRA.* "
        r"\(2\) --pipeline-parallel-size: .* \(3\) unknown flag --frobnicate; see --help "
        r"\(4\) api.seed must be .*",
        str(refusal.value),
    )


def test_flags_that_change_nothing_are_listed_in_one_line(caplog):
    line = (
        "--trust_remote_code org/name --tool-call-parser hermes -O3 -cc.mode=3 -pp 1 -q gptq "
        "--no-enable-lora --tokenizer org/name/ --limit-mm-per-prompt.audio 0 --swap-space 4 ' '"
    )
    assert conf_of(line) == load(None, ["model.name=org/name"])
    with caplog.at_level("INFO"):
        log_ignored(flags_of(line))
    assert caplog.messages == [
        "these flags of vLLM change nothing in Vigil: --trust-remote-code, --tool-call-parser, "
        "--optimization-level, --compilation-config.mode, --pipeline-parallel-size, "
        "--quantization, --no-enable-lora, --tokenizer, --limit-mm-per-prompt.audio, --swap-space"
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_that_the_command_line_overrides(tmp_path, encoding):
    (file := tmp_path / "serve.yaml").write_text(
        "model: org/模型\r\nport: 9000\nmax_model_len: 4k\nserved-model-name: [a, b]\nseed:\n"
        "enable-prefix-caching: false\ntrust-remote-code: true\nenable-lora: false\n"
        "limit-mm-per-prompt: {image: 3}\n",
        encoding,
    )
    same = "--max-model-len 4000 --served-model-name a b --no-enable-prefix-caching"
    same += " --limit-mm-per-prompt.image 3"
    assert conf_of(f"--config {file}") == conf_of(f"org/模型 --port 9000 {same}")
    assert conf_of(f"other --port 7 --config={file}") == conf_of(f"other --port 7 {same}")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: 1\napi-key: sesame: x", "not valid YAML, at line 2"),
        ("[api]", "must be YAML"),
        ("config: other.yaml", "cannot name another"),
        ("max-model-length: 3", "did you mean --max-model-len?"),
    ],
)
def test_a_bad_config_file_is_refused_without_quoting_it(tmp_path, text, words):
    (file := tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(ConfError) as refusal:
        conf_of(f"--config {file}")
    assert words in str(refusal.value) and "sesame" not in str(refusal.value)


def test_tracing_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setattr("supervisor.commands.flags.settings.distributions", lambda name: [])
    assert missing_extras(conf_of("")) == []
    [problem] = missing_extras(conf_of("--otlp-traces-endpoint http://127.0.0.1:4318"))
    assert "pip install 'vigil-serve[tracing]'" in problem


def test_no_flag_is_in_two_tables():
    assert len(ARITIES) == 1 + len(EQUIVALENTS) + len(IGNORED) + sum(len(r.flags) for r in REFUSALS)


def test_a_flags_value_is_checked_like_its_keys():
    with pytest.raises(ConfError, match=r"memory\.fraction must be"):
        conf_of("--gpu-memory-utilization 90")


def test_the_manual_lists_every_flag_with_its_keys():
    rows = re.findall(r"^\| (`-.*?) \| (.*?) \|", (ROOT / "docs/migrating.md").read_text(), re.M)
    keys = {name: cell for names, cell in rows for name in re.findall(r"`(-[\w-]+)", names)}
    for name, flag in EQUIVALENTS.items():
        assert all(key in keys[name] for key in flag.keys.split())


def test_version_prints_the_installed_one():
    printed = subprocess.check_output([sys.executable, "-m", "supervisor", "--version"], text=True)
    assert printed == f"vigil {importlib.metadata.version('vigil-serve')}\n"
