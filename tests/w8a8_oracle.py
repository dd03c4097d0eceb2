"""transformers, with each W8A8 projection replaced by the arithmetic that its format documents.

It works from the quantized checkpoint's own tensors, and shares no code with Vigil's readers.
"""

import json

import torch

from bench.checkpoints.gptq import read_tensors
from tests.oracle import Oracle


class W8A8Oracle(Oracle):
    """`source` is the float model. Each of `ranks` rounds its own share of a row by itself."""

    def __init__(self, source, quantized, ranks=1, rounds=True):
        """Unless it `rounds`, activations stay floats: a mistake that a test must see."""
        super().__init__(source)
        self._round = torch.round if rounds else torch.clone
        description = quantized / "quant_model_description.json"
        kinds = json.loads(description.read_text()) if description.exists() else {}
        stored = {_short(name): tensor for name, tensor in read_tensors(quantized).items()}
        kinds = {_short(name): kind for name, kind in kinds.items()}
        for full_name, module in self.model.named_modules():
            name = _short(full_name)
            own = {
                k.rpartition(".")[2]: v for k, v in stored.items() if k.rpartition(".")[0] == name
            }
            if name.endswith("_layernorm") and "bias" in own:
                module.register_forward_hook(lambda _, x, y, bias=own["bias"]: y + bias)
            if "weight" in own and own["weight"].dtype == torch.int8:
                is_cut = name.startswith("layers.") and name.endswith(("o_proj", "down_proj"))
                kind = kinds.get(f"{name}.weight")
                module.forward = self._product(own, kind, ranks if is_cut else 1)

    def _product(self, own, kind, ranks):
        weight, bias = own["weight"].double().T, own.get("bias", 0)

        def static(x, offset):
            return self._round(x / own["input_scale"] + offset).clamp(-128, 127).double()

        def modelslim(x):
            scale = own["deq_scale"]
            if scale.dtype == torch.int64:
                scale = torch.from_numpy(scale.numpy().astype("uint32").view("float32"))
            return ((static(x, own["input_offset"]) @ weight + own["quant_bias"]) * scale).float()

        def compressed(x):
            zero = own["input_zero_point"]
            restored = (static(x, zero) - zero) * own["input_scale"]
            return (restored @ (weight * own["weight_scale"].flatten()) + bias).float()

        def dynamic(x):
            shares = x.tensor_split(ranks, -1)
            steps = [share.abs().amax(-1, keepdim=True) / 127 for share in shares]
            rounded = [self._round(x / s).double() * s for x, s in zip(shares, steps, strict=True)]
            return (torch.cat(rounded, -1) @ weight * own["weight_scale"].flatten() + bias).float()

        if kind is None:
            return compressed if "input_scale" in own else dynamic
        return modelslim if kind == "W8A8" else dynamic


def _short(name):
    return name.removeprefix("model.").removeprefix("language_model.")


def assert_rounds_alike(actual, expected):
    """Float noise now and then moves an activation to the next level, which changes its token's
    log-probabilities by about 0.02. Without the rounding, nearly every token is that far off."""
    errors = (torch.tensor(actual) - torch.tensor(expected)).abs()
    assert errors.quantile(0.75) < 1e-3 and errors.max() < 0.15, errors


def by_role(**kinds):
    """A recipe for `write_modelslim`: the type of the first role that a name has, else `rest`."""
    return lambda name: next((kinds[role] for role in kinds if role in name), kinds["rest"])
