import msgspec
import pytest

from conf.loader import ConfError, load, render
from conf.schema import Conf

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = '# Café\n[model]\nname = "modèle"\n\n[decode]\nreplicas = 2\n'


@pytest.fixture
def write(tmp_path):
    def write(content):
        file = tmp_path / "vigil.toml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(file)

    return write


def refusal(path, *overrides):
    with pytest.raises(ConfError) as caught:
        load(path, overrides)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_the_packaged_file_serves_smolvlm_with_its_own_preprocessing():
    model = load(None, []).model
    assert model.served_names == (SMOLVLM,)
    assert model.processor == {}


def test_a_conf_path_means_the_packaged_file_only_where_it_does_not_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load("conf/epd.toml", []) == load(None, [])
    assert "cannot read epd.toml" in refusal("epd.toml")
    assert "cannot read conf/other.toml" in refusal("conf/other.toml")
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/epd.toml").write_text(TEXT)
    assert load("conf/epd.toml", []).model.name == "modèle"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_an_editor_saved_it(write, encoding, newline):
    expected = load(write(TEXT), [])
    assert load(write(TEXT.replace("\n", newline).encode(encoding)), []) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT.encode("cp1252"), "line 1: not valid UTF-8; save the file as UTF-8"),
        ("[model]\nname = x\n", "not valid TOML: Invalid value (at line 2"),
        ('[model]\nname =\u00a0"x"', "the character there is NO-BREAK SPACE"),
        ("[model]\r\nname = \u201cx\u201d", "LEFT DOUBLE QUOTATION MARK"),
        ("", "model.name is missing"),
        (TEXT + "[decod]\nreplicas = 1", "decod.replicas; the nearest valid one is decode.rep"),
        (TEXT + "[routers]", "unknown key routers"),
        (TEXT + "[[api]]\nport = 1", "api is a table"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_one_line_that_names_the_cause(write, content, words):
    assert words in refusal(write(content))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("decode.replica=2", "decode.replica; the nearest valid one is decode.replicas"),
        ("model.kv_cache_mb=2", "kv_cache_mb; the nearest valid one is decode.kv_cache_mb"),
        ("port=1", "nearest valid one is api.port"),
        ("supervisor.stall-timeout=1", "nearest valid one is supervisor.stall_timeout_s"),
        ("encoder.prefix_cache=true", "unknown key encoder.prefix_cache"),
        ("decode.replicas", "--set takes key=value"),
        ("decode.replicas=0", "decode.replicas must be a whole number from 1 to"),
        ("prefill.replicas=-1", "prefill.replicas must be a whole number from 0 to"),
        ("prefill.replicas=true", "prefill.replicas must be a whole number"),
        ("api.port=70000", "api.port must be a whole number from 1 to 65535, not 70000"),
        ("api.port=80\nx=1", "api.port must be"),
        ("api.max_queue=" + "9" * 30, "api.max_queue must be"),
        ("api.host=", "api.host must be a string that is not empty"),
        ("admin.faults=yes", "admin.faults must be true or false, not 'yes'"),
        ("engine.kv_cache_mb=nan", "engine.kv_cache_mb must be a number above 0"),
        ("supervisor.drain_s=inf", "supervisor.drain_s must be a number from 0"),
        ("model.dtype=bf16", 'did you mean "bfloat16"?'),
        ("model.dtype=fp32", 'did you mean "float32"?'),
        ("model.device=gpu", 'did you mean "cuda"'),
        ("model.served_name=[]", "model.served_name must be"),
        ("model.name=\udcff", "not valid UTF-8"),
        ("router.policy=round-robin", 'did you mean "round_robin"'),
        ("model.processor=3", "model.processor must be a table"),
        ("model.processor.size.longest_edge=nan", "model.processor.size.longest_edge must be"),
        ("api.media_proxy=proxy:3128", "api.media_proxy: write an http(s) URL"),
        ("admin.port=8000", "api.port and admin.port are both 8000"),
        ("supervisor.heartbeat_interval_s=2", "supervisor.heartbeat_timeout_s (2) must be above"),
        ("decode.heartbeat_timeout_s=0.1", "decode.heartbeat_timeout_s (0.1) must be above"),
    ],
)
def test_a_bad_override_is_one_line_that_names_the_key(override, words):
    assert words in refusal(None, override)


def test_two_addresses_may_share_a_port_unless_one_covers_the_other():
    assert load(None, ["admin.port=8000", "admin.host=127.0.0.2"]).admin.port == 8000
    assert "both 8000" in refusal(None, "admin.port=8000", "api.host=0.0.0.0")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("123", ("123",)),
        ("1.50", ("1.50",)),
        ("true", ("true",)),
        ("a=b", ("a=b",)),
        ('"quoted"', ("quoted",)),
        ('["a", "b", "a"]', ("a", "b")),
    ],
)
def test_a_string_key_takes_a_bare_value_as_it_was_typed(text, names):
    assert load(None, [f"model.served_name={text}"]).model.served_names == names


def test_the_last_override_wins_and_may_mend_the_file(write):
    file = write(TEXT + "[api]\nport = 70000")
    assert load(file, ["api.port=1", "api.port = 2"]).api.port == 2


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_an_ipv6_host_may_have_brackets(host):
    assert load(None, [f"api.host={host}"]).api.host == "::1"


def test_a_processor_option_cannot_be_set_inside_a_value():
    override = "model.processor.size.longest_edge.x=1"
    assert "size.longest_edge is not a table" in refusal("conf/epd-one-tile.toml", override)


def test_a_processor_override_keeps_the_files_other_options():
    conf = load("conf/epd-one-tile.toml", ["model.processor.max_image_size.longest_edge=256"])
    assert conf.model.processor == {
        "size": {"longest_edge": 512},
        "max_image_size": {"longest_edge": 256},
    }


def test_a_stages_override_applies_to_that_stage_alone():
    overrides = ["engine.kv_cache_mb=64", "prefill.prefix_cache=false", "decode.kv_cache_mb=0.5"]
    conf = load(None, [*overrides, "encoder.stall_timeout_s=9"])
    prefill, decode = conf.engine_for("prefill"), conf.engine_for("decode")
    assert (prefill.kv_cache_mb, prefill.prefix_cache) == (64, False)
    assert (decode.kv_cache_mb, decode.prefix_cache) == (0.5, True)
    stages = ["encoder", "prefill", "decode", "api", "transfer"]
    assert [conf.supervisor_for(stage).stall_timeout_s for stage in stages] == [9, 3, 3, 3, 3]


def test_a_conf_survives_msgpack_and_its_own_rendering(write):
    conf = load(None, ['model.served_name=["a", "é\\""]', "decode.max_sequences=3"])
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(conf), type=Conf) == conf
    assert load(write(render(conf)), []) == conf
