"""Every key, with its type, range and default. docs/configuration.md says what each one means."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, structs

# Every number has an upper bound, which also keeps out inf, nan and what msgpack cannot carry.
_LARGEST = 1_000_000_000
MOST_DRAFT_TOKENS = 15

Name = Annotated[str, Meta(min_length=1)]
# What an Authorization header can carry.
Secret = Annotated[str, Meta(pattern=r"\A[!-~]+\Z")]
Port = Annotated[int, Meta(ge=1, le=65535)]
Count = Annotated[int, Meta(ge=0, le=_LARGEST)]
PositiveCount = Annotated[int, Meta(ge=1, le=_LARGEST)]
Replicas = Annotated[int, Meta(ge=0, le=1024)]
Delay = Annotated[float, Meta(ge=0, le=_LARGEST)]
Seconds = Annotated[float, Meta(gt=0, le=_LARGEST)]
Megabytes = Annotated[float, Meta(gt=0, le=_LARGEST)]
Cards = Annotated[list[Annotated[int, Meta(ge=0, le=1023)]], Meta(min_length=1)]


class Table(Struct, frozen=True, forbid_unknown_fields=True):
    """One table of the TOML file."""


class ModelConf(Table, frozen=True):
    name: Name
    revision: Name | None = None
    served_name: Name | Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None
    device: Literal["auto", "npu", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Literal["int8", "int4"] | None = None
    kernels: Literal[
        "auto", "avx2", "avx512", "avx512_vnni", "avx512_bf16", "neon", "reference"
    ] = "auto"
    on_self_test_failure: Literal["fall_back", "refuse"] = "fall_back"
    max_len: Annotated[int, Meta(ge=2, le=_LARGEST)] | Literal["auto"] | None = None
    chat_template: Name | None = None
    chat_template_kwargs: dict[str, Any] = {}
    processor: dict[str, Any] = {}
    config_overrides: dict[str, Any] = {}
    generation_config: Name = "auto"
    sampling: dict[str, Any] = {}

    @property
    def served_names(self) -> tuple[str, ...]:
        """The names that the API answers to, never empty."""
        names = self.served_name or self.name
        return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))


class ApiConf(Table, frozen=True):
    host: Name = "127.0.0.1"
    port: Port = 8000
    key: Secret | Annotated[tuple[Secret, ...], Meta(min_length=1)] | None = None
    max_queue: Count = 1024
    max_memory_mb: Annotated[float, Meta(ge=1, le=_LARGEST)] = 512.0
    queue_timeout_s: Seconds = 120.0
    request_timeout_s: Seconds | None = None
    max_output_tokens: PositiveCount | None = None
    allowed_media_hosts: list[Name] = []
    media_proxy: Name | None = None
    cors_origins: list[Name] = []
    max_images: Count | None = None
    max_videos: Count | None = None
    video_fps: Annotated[float, Meta(ge=1e-4, le=1000)] | None = None
    video_frames: PositiveCount | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    tls_cert: Name | None = None
    tls_key: Name | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key,) if isinstance(self.key, str) else self.key or ()


class AdminConf(Table, frozen=True):
    host: Name = "127.0.0.1"
    port: Port = 8001
    key: Secret | None = None
    faults: bool = False
    tls_cert: Name | None = None
    tls_key: Name | None = None


class LogConf(Table, frozen=True):
    format: Literal["text", "json"] = "text"
    incident_dir: Name | None = None
    max_incidents: PositiveCount = 50


class TracingConf(Table, frozen=True):
    otlp_endpoint: Name | None = None


class SupervisorConf(Table, frozen=True):
    heartbeat_interval_s: Seconds = 0.25
    heartbeat_timeout_s: Seconds = 2.0
    stall_timeout_s: Seconds = 3.0
    on_hang: Literal["restart", "report"] = "restart"
    integrity_interval_s: Delay = 5.0
    max_restarts: Count = 5
    restart_window_s: Seconds = 600.0
    give_up_after_s: Delay = 600.0
    drain_delay_s: Delay = 0.0
    drain_s: Delay = 25.0
    # The longest time without progress inside each announced phase, not the phase's length.
    download_timeout_s: Seconds = 120.0
    load_timeout_s: Seconds = 120.0
    warm_up_timeout_s: Seconds = 60.0
    compile_timeout_s: Seconds = 600.0


class EngineConf(Table, frozen=True):
    kv_cache_mb: Megabytes | None = None
    state_cache_mb: Megabytes | None = None
    prefix_cache: bool = True
    max_batch_tokens: PositiveCount | None = None
    max_sequences: PositiveCount = 256
    graphs: bool = True

    def batch_tokens_on(self, device: str) -> int:
        return self.max_batch_tokens or (512 if device == "cpu" else 2048)


class SpeculationConf(Table, frozen=True):
    method: Literal["none", "ngram", "draft", "mtp"] | None = None
    model: Name | None = None
    revision: Name | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=MOST_DRAFT_TOKENS)] = MOST_DRAFT_TOKENS
    min_match: Annotated[int, Meta(ge=1, le=64)] = 2

    def on(self, device: str) -> "SpeculationConf":
        """With the method that applies on this kind of device."""
        default = "draft" if self.model else "ngram" if device == "cpu" else "none"
        return structs.replace(self, method=self.method or default)


class MemoryConf(Table, frozen=True):
    fraction: Annotated[float, Meta(gt=0, le=1)] | None = None
    cards_mb: list[Megabytes] = []
    keeper: bool = True


class StageConf(Table, frozen=True):
    """A stage's own keys. None leaves the value to [supervisor]: see `Conf.supervisor_for`."""

    replicas: Replicas = 1
    hosts: list[Name] = []
    devices: list[Cards] = []
    standby: bool = False
    env: dict[Name, Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")]] = {}
    heartbeat_timeout_s: Seconds | None = None
    stall_timeout_s: Seconds | None = None
    load_timeout_s: Seconds | None = None
    warm_up_timeout_s: Seconds | None = None
    compile_timeout_s: Seconds | None = None


class EngineStageConf(StageConf, frozen=True):
    """A stage that runs an engine. None leaves the value to [engine]: see `Conf.engine_for`."""

    tensor_parallel: Annotated[int, Meta(ge=1, le=1024)] = 1
    kv_cache_mb: Megabytes | None = None
    state_cache_mb: Megabytes | None = None
    prefix_cache: bool | None = None
    max_batch_tokens: PositiveCount | None = None
    max_sequences: PositiveCount | None = None
    graphs: bool | None = None


class EncoderConf(StageConf, frozen=True):
    pass


class PrefillConf(EngineStageConf, frozen=True):
    pass


class DecodeConf(EngineStageConf, frozen=True):
    replicas: Annotated[int, Meta(ge=1, le=1024)] = 1


class TransferConf(Table, frozen=True):
    backend: Literal["shm", "valkey", "datasystem"] = "shm"
    address: Name | None = None
    capacity_mb: Megabytes | None = None
    username: Name | None = None
    password: Secret | None = None
    tls: bool = False
    tls_ca: Name | None = None
    tls_cert: Name | None = None
    tls_key: Name | None = None


class ClusterConf(Table, frozen=True):
    ray_address: Name | None = None


class RouterConf(Table, frozen=True):
    policy: Literal["least_loaded", "random", "round_robin", "cache_aware"] = "least_loaded"
    on_failure: Literal["fail", "resume"] = "fail"
    stage_wait_s: Delay = 5.0


class Conf(Table, frozen=True):
    model: ModelConf
    api: ApiConf = ApiConf()
    admin: AdminConf = AdminConf()
    log: LogConf = LogConf()
    tracing: TracingConf = TracingConf()
    supervisor: SupervisorConf = SupervisorConf()
    encoder: EncoderConf = EncoderConf()
    prefill: PrefillConf = PrefillConf()
    decode: DecodeConf = DecodeConf()
    engine: EngineConf = EngineConf()
    speculation: SpeculationConf = SpeculationConf()
    memory: MemoryConf = MemoryConf()
    transfer: TransferConf = TransferConf()
    cluster: ClusterConf = ClusterConf()
    router: RouterConf = RouterConf()

    @property
    def stages(self) -> dict[str, StageConf]:
        return {"encoder": self.encoder, "prefill": self.prefill, "decode": self.decode}

    def engine_for(self, stage: str) -> EngineConf:
        """[engine] as it applies to "prefill" or "decode"."""
        return _overridden(self.engine, self.stages[stage])

    def supervisor_for(self, stage: str) -> SupervisorConf:
        """[supervisor] as it applies to a stage, or to "api", "transfer" or "keeper"."""
        if stage not in self.stages:
            return self.supervisor
        return _overridden(self.supervisor, self.stages[stage])


_T = TypeVar("_T", bound=Table)


def _overridden(table: _T, stage: StageConf) -> _T:
    values = {key: getattr(stage, key, None) for key in table.__struct_fields__}
    return structs.replace(table, **{k: v for k, v in values.items() if v is not None})
