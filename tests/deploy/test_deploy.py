"""The files in deploy/ cannot run in CI, so they are held against the server's own settings."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from supervisor import __version__
from supervisor.__main__ import _parser
from supervisor.commands.flags.settings import load_conf
from supervisor.commands.flags.vllm import parse_flags

ROOT = Path(__file__).parents[2]
# After the drain: for the last errors to reach their clients, and for the actors to exit.
STOPPING_S = 20


@pytest.fixture
def conf_of(monkeypatch):
    def conf_of(flags, variables=()):
        for name in variables:
            monkeypatch.setenv(name, "sesame")
        return load_conf(parse_flags(_parser(), flags))

    return conf_of


def longest_stop_s(conf):
    return conf.supervisor.drain_delay_s + conf.supervisor.drain_s + STOPPING_S


def test_the_image_listens_where_it_says(conf_of):
    text = (ROOT / "deploy/Dockerfile").read_text()
    conf = conf_of(json.loads(re.search(r"^CMD (.*)", text, re.M)[1]))
    assert conf.api.host == "0.0.0.0"
    assert f"EXPOSE {conf.api.port}\n" in text


@pytest.mark.parametrize(("extras", "suffix"), [("", ""), ("ray,valkey", "[ray,valkey]")])
def test_the_image_gives_pip_no_empty_brackets_which_it_would_take_for_the_path(extras, suffix):
    [package] = re.findall(r'pip install .*(".*")', (ROOT / "deploy/Dockerfile").read_text())
    expanded = subprocess.check_output(["/bin/sh", "-c", f"echo {package}"], env={"EXTRAS": extras})
    assert expanded.decode() == f"/tmp/vigil{suffix}\n"


def test_compose_guards_both_ports_and_outwaits_the_drain(conf_of):
    service = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]["vigil"]
    conf = conf_of(service["command"], service["environment"])
    assert conf.api.key and conf.admin.key
    published = [int(each.rpartition(":")[2]) for each in service["ports"]]
    assert published == [conf.api.port, conf.admin.port]
    assert int(service["stop_grace_period"].removesuffix("s")) >= longest_stop_s(conf)


def test_kubernetes_leaves_the_tree_to_heal_and_outwaits_the_drain(conf_of):
    deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    conf = conf_of(container["args"], [each["name"] for each in container["env"]])
    assert container["image"] == f"vigil:{__version__}"
    assert container["ports"][0]["containerPort"] == conf.api.port
    paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("liveness", "readiness")]
    assert paths == ["/health", "/ready"]
    assert pod["terminationGracePeriodSeconds"] >= longest_stop_s(conf)


@pytest.mark.parametrize("version", ["2.7.1", "2.7.1+cpu", "2.7.1.dev20250724", "2.13.0.post2"])
def test_the_ascend_extra_accepts_the_vendors_torch_and_torch_npu(version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = map(Requirement, project["dependencies"] + project["optional-dependencies"]["ascend"])
    torches = [each for each in needs if each.name.startswith("torch")]
    assert [each.specifier.contains(version, prereleases=True) for each in torches] == [True, True]
