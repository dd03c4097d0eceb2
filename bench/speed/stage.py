"""What a run of the speed benchmark has at hand: its servers, its peers and its prompts."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from bench.speed.limits import Peaks
from bench.speed.side import Side
from npu.config.hub import locate
from npu.config.spec import ModelSpec, read_spec
from supervisor.drill.prompts import Chat, Prompts, made_up_photo
from supervisor.drill.server import ONE_TILE, Server

HEADLINE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# For the rows that compare Vigil with itself, where a small model shows the tree's costs best.
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
OURS = "Vigil"
_WORDS_BESIDE_AN_IMAGE = 8


@dataclass
class Stage:
    rounds: int
    settings: Sequence[str]
    # By what they serve, as the flags of the command name it.
    peers: Mapping[str, Sequence[Side]] = field(default_factory=dict)
    model: str = HEADLINE_MODEL
    servers: ExitStack = field(default_factory=ExitStack)
    _headline: tuple[int, Side, ExitStack] | None = None

    @cached_property
    def peaks(self) -> Peaks:
        return Peaks()

    def headline(self, bits: int) -> Side:
        """The default tree on `model`. It stays up until a row needs weights of another width."""
        if self._headline is not None and self._headline[0] == bits:
            return self._headline[1]
        if self._headline is not None:
            self._headline[2].close()
        own = self.servers.enter_context(ExitStack())
        settings = [f"model.quantization=int{bits}"] if bits < 16 else []
        _, side = own.enter_context(self.serve(self.model, *settings))
        self._headline = bits, side, own
        return side

    @cached_property
    def text(self) -> tuple[Server, Side]:
        """The default tree on the text model. It stays up for all the rows that need it."""
        return self.servers.enter_context(self.serve(TEXT_MODEL))

    @cached_property
    def vision(self) -> tuple[Server, Side]:
        server, side = self.servers.enter_context(self.serve(VISION_MODEL))
        asyncio.run(side.first_token_s(self.images(1)()))
        return server, side

    @contextmanager
    def serve(
        self, model: str, *settings: str, module: str = "supervisor", conf: str = ONE_TILE
    ) -> Iterator[tuple[Server, Side]]:
        """It speculates only if asked, since made-up prompts get repetitive answers."""
        settings = f"model.name={model}", "speculation.method=none", *self.settings, *settings
        with Server(*settings, conf=conf, module=module) as server:
            side = Side(OURS, server.url)
            asyncio.run(side.greet())
            yield server, side

    @staticmethod
    def texts(side: Side, count: int, tokens: int) -> Callable[[], list[Chat]]:
        prompts = Prompts()
        return lambda: [prompts.messages(tokens - side.template_tokens) for _ in range(count)]

    @staticmethod
    def images(count: int) -> Callable[[], list[Chat]]:
        prompts = Prompts([made_up_photo()])
        return lambda: [prompts.messages(_WORDS_BESIDE_AN_IMAGE) for _ in range(count)]

    @staticmethod
    def spec(model: str) -> ModelSpec:
        return read_spec(locate(model), "auto")
