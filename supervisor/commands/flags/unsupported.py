"""vLLM's flags that have no equivalent: those that Vigil ignores, and those that it refuses.

A flag is ignored only if the server gives the same answers, as safely, without it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from supervisor.commands.flags.equivalents import Line, count
from supervisor.commands.flags.words import Arity, Given


def _flags(none: str = "", one: str = "", many: str = "") -> dict[str, Arity]:
    """Names without their dashes, by the number of values that each takes."""
    groups: dict[Arity, str] = {"none": none, "one": one, "many": many}
    return {f"--{name}": arity for arity, names in groups.items() for name in names.split()}


# Vigil always does these, or learns them from the model.
_AUTOMATIC = _flags(
    none="""enable-auto-tool-choice enable-chunked-prefill enable-reasoning trust-remote-code
    enable-prompt-tokens-details enable-request-id-headers enable-tokenizer-info-endpoint
    enable-fault-tolerance async-scheduling disable-sliding-window interleave-mm-strings
    allow-deprecated-quantization trust-request-mm-kwargs""",
    one="""tool-call-parser reasoning-parser reasoning-config code-revision model-impl
    guided-decoding-backend structured-outputs-config fault-tolerance-config watchdog-config
    sse-keep-alive-interval""",
)
# These tune vLLM's own scheduler, kernels, caches and loader.
_TUNING = _flags(
    none="""disable-custom-all-reduce disable-cascade-attn disable-chunked-mm-input
    disable-hybrid-kv-cache-manager disable-mm-preprocessor-cache skip-mm-profiling
    enable-expert-parallel enable-eplb enable-ep-weight-filter enable-dbo numa-bind
    enable-flashinfer-autotune disable-frontend-multiprocessing use-v2-block-manager
    use-tqdm-on-load release-weight-page-cache scheduler-reserve-full-isl enable-prefill-hold
    disable-nccl-for-dp-synchronization enable-batch-sharded-sampling enable-cumem-allocator
    kv-sharing-fast-prefill mm-device-do-normalize enable-extensible-kv-cache""",
    one="""additional-config compilation-config optimization-level performance-mode kernel-config
    attention-backend attention-config moe-backend linear-backend all2all-backend eplb-config
    expert-placement-strategy block-size swap-space num-gpu-blocks-override watermark
    prefix-caching-hash-algo kv-offloading-size kv-offloading-backend max-seq-len-to-capture
    max-cudagraph-capture-size long-prefill-token-threshold max-num-partial-prefills
    max-long-partial-prefills num-scheduler-steps max-num-scheduled-tokens scheduling-policy
    stream-interval async-scheduling-depth encoder-cache-size distributed-executor-backend
    distributed-timeout-seconds cpu-distributed-timeout-seconds master-addr master-port
    data-parallel-address data-parallel-rpc-port data-parallel-backend api-server-count
    renderer-num-workers max-parallel-loading-workers safetensors-load-strategy
    safetensors-prefetch-num-threads safetensors-prefetch-block-size model-loader-extra-config
    mm-processor-cache-gb mm-processor-cache-type mm-processor-device mm-hasher-algorithm
    mm-encoder-tp-mode mm-encoder-attn-backend mm-shm-cache-max-object-size-mb mm-tensor-ipc
    cp-kv-cache-interleave-size dcp-kv-cache-interleave-size mamba-backend mamba-cache-dtype
    mamba-ssm-cache-dtype mamba-cache-mode mamba-block-size gdn-prefill-backend
    video-pruning-rate max-loras max-lora-rank max-cpu-loras lora-dtype""",
    many="cudagraph-capture-sizes cuda-graph-sizes ignore-patterns numa-bind-nodes numa-bind-cpus",
)
# These shape vLLM's logs, metrics and web framework.
_REPORTING = _flags(
    none="""disable-log-requests enable-log-requests disable-log-stats enable-log-outputs
    enable-log-deltas log-error-stack disable-uvicorn-access-log disable-fastapi-docs
    enable-offline-docs aggregate-engine-logging enable-server-load-tracking kv-cache-metrics
    cudagraph-metrics enable-mfu-metrics enable-logging-iteration-details
    fail-on-environ-validation""",
    one="""uvicorn-log-level log-level logging-config log-config-file max-log-len profiler-config
    disable-access-log-for-endpoints show-hidden-metrics-for-version kv-cache-metrics-sample
    h11-max-incomplete-event-size h11-max-header-count""",
    many="collect-detailed-traces",
)
IGNORED = _AUTOMATIC | _TUNING | _REPORTING


@dataclass(frozen=True)
class Refusal:
    flags: dict[str, Arity]
    instead: str
    # Whether this value asks for nothing but what Vigil does anyway. Raises ValueError.
    is_harmless: Callable[[Given, Line], bool] = lambda flag, _: not flag.is_on


def _one_of(*values: str) -> Callable[[Given, Line], bool]:
    return lambda flag, _: flag.text in values


def _same_as(other: str) -> Callable[[Given, Line], bool]:
    return lambda flag, line: (
        other in line and flag.text.rstrip("/") == line[other].text.rstrip("/")
    )


def _only_caches(flag: Given, _: Line) -> bool:
    """An instance with both roles is a whole server, whose connector is one more prefix cache."""
    return flag.table().get("kv_role") in (None, "kv_both")


_ONE_COMMAND = "one Vigil spans all hosts, so run it once, with decode.hosts (docs/multi-host.md)"
_NO_POOLING = "Vigil only generates, so keep embedding, ranking and reward models on vLLM"
_FROM_THE_FOLDER = "Vigil reads the model's own folder, so copy those files into it"
_AT_A_PROXY = "Vigil has no such setting, so do that in a reverse proxy in front of it"

REFUSALS = (
    Refusal(
        _flags(none="enable-lora", many="lora-modules", one="default-mm-loras"),
        "Vigil has no LoRA, so merge the adapter into the model (peft's merge_and_unload)",
    ),
    Refusal(_flags(one="runner task convert"), _NO_POOLING, _one_of("auto", "generate", "none")),
    Refusal(_flags(one="pooler-config override-pooler-config"), _NO_POOLING),
    Refusal(
        _flags(one="kv-transfer-config"),
        "Vigil runs prefill and decode itself, so start it once in place of all instances and "
        "their proxy, without this flag, and set prefill.replicas and decode.replicas",
        _only_caches,
    ),
    Refusal(
        _flags(none="mm-encoder-only", one="ec-transfer-config"),
        "Vigil runs the encoders itself, so drop it and set encoder.replicas",
    ),
    Refusal(
        _flags(
            one="pipeline-parallel-size decode-context-parallel-size prefill-context-parallel-size"
        ),
        "Vigil splits a model only by --tensor-parallel-size, so raise that instead",
        _one_of("1"),
    ),
    Refusal(
        _flags(
            none="""headless data-parallel-hybrid-lb data-parallel-external-lb
            data-parallel-multi-port-external-lb""",
            one="data-parallel-rank",
        ),
        _ONE_COMMAND,
    ),
    Refusal(_flags(one="nnodes"), _ONE_COMMAND, _one_of("1")),
    Refusal(_flags(one="node-rank data-parallel-start-rank"), _ONE_COMMAND, _one_of("0")),
    Refusal(_flags(one="data-parallel-size-local"), _ONE_COMMAND, _same_as("--data-parallel-size")),
    Refusal(
        _flags(one="device-ids"),
        "choose cards with ASCEND_RT_VISIBLE_DEVICES, CUDA_VISIBLE_DEVICES or decode.devices",
    ),
    Refusal(
        _flags(one="cpu-offload-gb"),
        "Vigil keeps all weights on the cards, so use more cards or --quantization int8",
        _one_of("0"),
    ),
    Refusal(
        _flags(one="kv-cache-dtype"),
        "Vigil keeps KV in the model's dtype, so drop it and see what --check says fits",
        _one_of("auto"),
    ),
    Refusal(
        _flags(one="load-format"),
        "Vigil loads real, unsharded safetensors or PyTorch files, so name such a checkpoint",
        _one_of("auto", "hf", "safetensors", "pt", "fastsafetensors", "runai_streamer"),
    ),
    Refusal(_flags(one="tokenizer hf-config-path"), _FROM_THE_FOLDER, _same_as("--model")),
    Refusal(_flags(one="tokenizer-revision"), _FROM_THE_FOLDER, _same_as("--revision")),
    Refusal(
        _flags(one="tokenizer-mode config-format"),
        "Vigil reads only Hugging Face's formats, so name a checkpoint in those and drop it",
        _one_of("auto", "hf", "slow"),
    ),
    Refusal(_flags(one="download-dir"), "set HF_HUB_CACHE, or MODELSCOPE_CACHE, instead"),
    Refusal(_flags(one="hf-token"), "set HF_TOKEN instead"),
    Refusal(
        _flags(one="chat-template-content-format"),
        "Vigil gives the template the format that the template reads, so drop it",
        _one_of("auto"),
    ),
    Refusal(
        _flags(none="trust-request-chat-template"),
        "Vigil runs no template from a request, so give yours with --chat-template",
    ),
    Refusal(
        _flags(
            one="""tool-parser-plugin reasoning-parser-plugin io-processor-plugin worker-cls
            worker-extension-cls scheduler-cls logits-processor-pattern tool-server""",
            many="logits-processors",
        ),
        "Vigil runs no plug-ins, so drop it if the answers do not depend on that code",
    ),
    Refusal(
        _flags(one="max-logprobs"),
        "Vigil gives at most 20, so lower it",
        lambda flag, _: flag.text != "-1" and count(flag.text) <= 20,
    ),
    Refusal(
        _flags(one="logprobs-mode"),
        "Vigil gives only raw_logprobs, so drop it if clients can use those",
        _one_of("raw_logprobs"),
    ),
    Refusal(
        _flags(one="response-role"), "Vigil answers as assistant, so drop it", _one_of("assistant")
    ),
    Refusal(
        _flags(none="enable-force-include-usage"),
        "have clients send stream_options.include_usage instead",
    ),
    Refusal(
        _flags(none="exclude-tools-when-tool-choice-none"),
        "have clients leave the tools out instead",
    ),
    Refusal(
        _flags(
            none="""skip-tokenizer-init tokens-only return-tokens-as-token-ids enable-prompt-embeds
            enable-mm-embeds enable-sleep-mode grpc""",
            one="kv-events-config weight-transfer-config watermark-config",
            many="masked-token-ids",
        ),
        "Vigil does not have this, so drop it if no client depends on it",
    ),
    Refusal(
        _flags(one="allowed-local-media-path"),
        "Vigil reads no file for a client, so drop it and send images as data: URLs",
    ),
    Refusal(
        _flags(many="allowed-media-domains"),
        "Vigil fetches from any public host, so restrict that in a proxy and set api.media_proxy",
    ),
    Refusal(_flags(one="uds"), "Vigil listens on TCP, so use --host 127.0.0.1 and --port"),
    Refusal(
        _flags(
            none="allow-credentials enable-ssl-refresh",
            one="middleware root-path ssl-ca-certs ssl-ciphers",
        ),
        _AT_A_PROXY,
    ),
    Refusal(_flags(one="ssl-cert-reqs"), _AT_A_PROXY, _one_of("0")),
    Refusal(_flags(one="allowed-methods allowed-headers"), _AT_A_PROXY, _one_of('["*"]')),
)
REFUSED = {name: refusal for refusal in REFUSALS for name in refusal.flags}
