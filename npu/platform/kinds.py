"""The kinds of accelerator, as far as they can be known without torch.

A new one is a row here and a module in `npu.backends`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    # The module whose import teaches torch this device, and "module:Class" of its back end.
    extension: str
    backend: str
    # "module:function" that opens another process's memory, and the storage's method that frees it.
    rebuild_shared: str
    release_shared: str
    # Tokens in one block of the KV cache.
    block_size: int
    # The library of its collectives, and the defaults of that library's environment.
    collectives: str
    collectives_env: dict[str, str]
    # Whether its attention takes float32, and the first major version of a card with bfloat16.
    has_float32: bool
    bfloat16_since: int
    # A host that has such cards has files under /dev that match.
    files: str
    # Lists the cards that a process may see, and so renumbers them from 0.
    visible: str
    # Whether the vendor's tool keeps the host's numbers in a container that has only some cards.
    ids_survive_containers: bool
    install: str
    # Whether "auto" may pass over cards that torch cannot use.
    optional: bool
    # Commands whose output has a card's health, and its PCI address. {} is its physical id.
    health: str
    board: str
    # The variable that names the folder of a process's logs, its default, and the files in it.
    logs: tuple[str, str, str] | None = None
    # The head sizes that its attention takes. Others are padded, though never to the first.
    head_dims: tuple[int, ...] = ()

    # Defaults for a worker's environment.
    env: tuple[tuple[str, str], ...] = ()
    # Values that a worker replaces: (the variable, the value, its replacement, why).
    unsafe_env: tuple[tuple[str, str, str, str], ...] = ()

    def page_width(self, head_dim: int) -> int:
        """How wide a head is in the KV cache."""
        wider = (size for size in self.head_dims[1:] if size > head_dim)
        return head_dim if head_dim in self.head_dims else next(wider, head_dim)


# In the order of preference.
KINDS = {
    "npu": Kind(
        extension="torch_npu",
        backend="npu.backends.ascend:AscendBackend",
        rebuild_shared="torch_npu.multiprocessing.reductions:rebuild_npu_tensor",
        release_shared="_release_ipc_counter_npu",
        block_size=128,
        collectives="hccl",
        # HCCL's fixed ports would clash where two groups share a card, or a dead rank still has
        # them.
        collectives_env={
            "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
            "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
        },
        has_float32=False,
        bfloat16_since=0,
        files="davinci[0-9]*",
        visible="ASCEND_RT_VISIBLE_DEVICES",
        ids_survive_containers=True,
        install="CANN and the torch_npu that matches torch, and source CANN's set_env.sh",
        optional=False,
        health="npu-smi info -i {} -t health",
        board="npu-smi info -i {} -t board",
        logs=("ASCEND_PROCESS_LOG_PATH", "~/ascend/log", "debug/plog/plog-{pid}_*.log"),
        # Ascend's documents list 128 and 192. CANN also takes 64, which is not worth padding to.
        head_dims=(64, 128, 192),
        env=(("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True"),),
        unsafe_env=(
            ("TASK_QUEUE_ENABLE", "2", "1", "it rules out graphs and the self-test's fallbacks"),
        ),
    ),
    "cuda": Kind(
        extension="torch.cuda",
        backend="npu.backends.cuda:CudaBackend",
        rebuild_shared="torch.multiprocessing.reductions:rebuild_cuda_tensor",
        release_shared="_release_ipc_counter_cuda",
        block_size=16,
        collectives="nccl",
        collectives_env={"NCCL_SOCKET_IFNAME": "lo"},
        has_float32=True,
        bfloat16_since=8,
        files="nvidia[0-9]*",
        visible="CUDA_VISIBLE_DEVICES",
        ids_survive_containers=False,
        install="NVIDIA's driver and a CUDA build of torch",
        optional=True,
        health="nvidia-smi -i {} --format=csv --query-gpu=ecc.errors.uncorrected.volatile.total",
        board="nvidia-smi -i {} --format=csv,noheader --query-gpu=pci.bus_id",
    ),
}
