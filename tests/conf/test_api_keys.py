import pytest

from conf.loader import ConfError, load, render
from supervisor.commands.flags.settings import warn_if_unguarded

KEY = "sk-hunter2"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv("VIGIL_API_KEY", raising=False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    (file := tmp_path / "a.toml").write_text(f'model.name = "m"\napi.key = ["{KEY}", "b"]')
    return str(file)


def test_the_key_comes_from_the_file_then_the_environment_then_a_flag(file, monkeypatch):
    assert load(file).api.keys == (KEY, "b")
    monkeypatch.setenv("VIGIL_API_KEY", "from-windows\r\n")
    assert load(file).api.keys == ("from-windows",)
    assert load(file, ["api.key=123"]).api.keys == ("123",)


def test_an_empty_variable_does_not_leave_the_server_unguarded(file, monkeypatch):
    monkeypatch.setenv("VIGIL_API_KEY", "")
    with pytest.raises(ConfError, match="VIGIL_API_KEY"):
        load(file)


def test_the_printed_settings_hide_the_key_and_do_not_load_without_it(file, tmp_path):
    printed = render(load(file))
    assert KEY not in printed
    (tmp_path / "b.toml").write_text(printed)
    with pytest.raises(ConfError, match=r"api\.key"):
        load(str(tmp_path / "b.toml"))


@pytest.mark.parametrize(
    "override",
    [f"api.key={KEY} é", f'api.key=["{KEY}", 1]', f"api.key:{KEY}", f"api.key {KEY}==", "api.key="],
)
def test_an_error_about_the_key_does_not_show_it(file, override):
    with pytest.raises(ConfError, match=r"api\.key") as caught:
        load(file, [override])
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("allowed_media_hosts", "10.0.0.0/8", "http://images.internal"),
        ("cors_origins", "http://localhost:3000", "https://chat.example.com/"),
    ],
)
def test_hosts_and_origins_are_checked_and_one_needs_no_list(file, key, good, bad):
    assert getattr(load(file, [f"api.{key}={good}"]).api, key) == [good]
    with pytest.raises(ConfError, match=f"api.{key}: '{bad}'"):
        load(file, [f'api.{key}=["{good}", "{bad}"]'])


def test_vllms_variable_is_a_key_unless_vigils_is_set(file, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "migrated\r\n")
    assert load(None).api.keys == load(file).api.keys == ("migrated",)
    assert load(file, ["api.key=flag"]).api.keys == ("flag",)
    monkeypatch.setenv("VIGIL_API_KEY", "new")
    assert load(file).api.keys == ("new",)


def test_vllms_variable_means_nothing_when_empty_as_in_vllm_and_is_never_shown(file, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert load(file).api.keys == (KEY, "b")
    monkeypatch.setenv("VLLM_API_KEY", f"{KEY} é")
    with pytest.raises(ConfError, match="VLLM_API_KEY") as caught:
        load(file)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "warns"),
    [
        (["api.host=0.0.0.0"], True),
        (["api.host=::"], True),
        (["api.host=10.0.0.5"], True),
        (["api.host=0.0.0.0", "api.key=k"], False),
        (["api.host=localhost"], False),
        ([], False),
    ],
)
def test_an_address_that_others_reach_gets_a_warning_without_a_key(file, caplog, overrides, warns):
    warn_if_unguarded(load(None, overrides))
    assert ("has no key" in caplog.text) == warns


def test_the_stores_password_and_a_stages_secrets_are_never_printed(file, monkeypatch):
    monkeypatch.setenv("VIGIL_TRANSFER_PASSWORD", f"{KEY}\r\n")
    proxy, mirror = f"http://user:{KEY}@proxy:3128", "https://mirror:8443/@hub"
    variables = {"HTTPS_PROXY": proxy, "DB_PASSWD": KEY, "HF_ENDPOINT": mirror}
    conf = load(file, [f"decode.env.{name}={value}" for name, value in variables.items()])
    assert conf.transfer.password == KEY
    assert KEY not in render(conf) and mirror in render(conf)
