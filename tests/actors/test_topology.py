from actors.topology import API, build_tree
from conf.loader import load
from npu.config.spec import read_spec
from supervisor.tree.spec import actors


def test_a_stages_longer_stall_time_out_applies_to_it_and_to_starvation(tiny_model):
    conf = load(None, ["prefill.stall_timeout_s=30"])
    specs = {each.name: each for each in actors(build_tree(conf, read_spec(tiny_model)))}
    patient = {name for name, spec in specs.items() if spec.timeouts.stall_timeout_s == 30}
    assert patient == {"prefill-0"}
    assert specs[API].args.supervisor.stall_timeout_s == 30
