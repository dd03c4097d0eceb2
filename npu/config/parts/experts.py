"""A mixture of experts in place of the MLP. Each rank holds some of the experts, whole."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec

from npu.config.config_file import Config, ModelError, convert
from npu.config.parts.manifest import Matmul, Matrix, PartSpec, PerExpert, RmsNorm
from npu.config.parts.mlp import MlpTensors, swiglu

if TYPE_CHECKING:
    from npu.config.text_spec import TextSpec
    from npu.distributed.shard import Shard

_Count = Annotated[int, msgspec.Meta(gt=0)]


class Routing(NamedTuple):
    """A row takes its `top_k` likeliest experts, by the softmax of the router's logits."""

    experts: int
    top_k: int
    # Whether the chosen experts' weights are rescaled to sum to 1.
    renormalize: bool
    # This rank's experts.
    own: range


class ExpertsTensors(NamedTuple):
    routing: Routing
    norm: RmsNorm
    # A logit for each expert, and then one for the shared expert if there is one.
    router: Matmul
    gate: PerExpert
    up: PerExpert
    down: PerExpert
    shared: MlpTensors | None


class ExpertsSpec(PartSpec, frozen=True):
    """Fields carry config.json's names on the wire."""

    count: _Count = msgspec.field(name="num_experts")
    top_k: _Count = msgspec.field(name="num_experts_per_tok")
    width: _Count = msgspec.field(name="moe_intermediate_size")
    renormalize: bool = msgspec.field(name="norm_topk_prob")
    # The width of an expert that every row takes, which the ranks divide as they do a dense MLP.
    shared_width: Annotated[int, msgspec.Meta(ge=0)] = 0

    @classmethod
    def read(
        cls, config: Config, *, renormalize: object, shared_width: object = 0
    ) -> "ExpertsSpec":
        """transformers 5 saves the count under another name than the published configs have."""
        own = {"norm_topk_prob": renormalize, "shared_width": shared_width, "type": cls.__name__}
        if "num_local_experts" in config:
            own["num_experts"] = config["num_local_experts"]
        spec = convert(config | own, cls)
        if spec.top_k > spec.count:
            raise ModelError(
                f"config.json: a token cannot take {spec.top_k} of {spec.count} experts"
            )
        return spec

    def routing(self, shard: "Shard") -> Routing:
        return Routing(self.count, self.top_k, self.renormalize, shard.share(self.count))

    def tensors(self, text: "TextSpec", shard: "Shard") -> ExpertsTensors:
        hidden, routing = text.hidden, self.routing(shard)
        gate, up, down = (
            PerExpert("mlp.experts", Matrix(name, *shape), self.count, routing.own)
            for name, shape in {
                "gate_proj": (self.width, hidden),
                "up_proj": (self.width, hidden),
                "down_proj": (hidden, self.width),
            }.items()
        )
        router, shared = [Matrix("mlp.gate", self.count, hidden, is_sensitive=True)], None
        if width := self.shared_width:
            router.append(Matrix("mlp.shared_expert_gate", 1, hidden, is_sensitive=True))
            own = shard.share(width, shard.unit)
            shared = swiglu("mlp.shared_expert", hidden, width, own)
        norm = text.norm("post_attention_layernorm")
        return ExpertsTensors(routing, norm, Matmul(tuple(router)), gate, up, down, shared)

    def buffers(self, text: "TextSpec", shard: "Shard") -> dict[str, int]:
        """Each of a row's experts has an input, a gate and an up, their product and an output."""
        hidden, pairs = text.hidden, self.top_k * (2 * text.hidden + 3 * self.width)
        buffers = {"normed": hidden, "logits": self.count + 1, "pairs": pairs + hidden}
        if self.shared_width:
            buffers |= {"inner": len(shard.share(self.shared_width, shard.unit)), "shared": hidden}
        return buffers

    def obstacle(self, text: "TextSpec", size: int, unit: int) -> str | None:
        if self.count < size:
            return f"is more than the model's {self.count} experts"
        if 0 < (units := -(-self.shared_width // unit)) < size:
            return f"is more than the {units} parts that the model's shared expert can be cut into"
        return None
