"""The metrics that are made of the workers' and the transfer actor's counters."""

from supervisor.telemetry.metrics import Series

_GAUGES = {
    "kv_blocks": ("kv_blocks", "Blocks in the KV cache"),
    "kv_blocks_used": ("kv_blocks_used", "Blocks of the KV cache that requests hold"),
    "capacity_bytes": ("store_capacity_bytes", "Size of the tensor store"),
    "leased_bytes": ("store_leased_bytes", "Space in the store that requests hold"),
    "cached_bytes": ("store_cached_bytes", "Space in the store that only caches embeddings"),
    "leases": ("store_leases", "Requests that hold a lease"),
    "memory_bytes": ("api_memory_bytes", "The part of api.max_memory_mb that requests hold"),
}
_TOTALS = {
    "started": ("started", "Pieces of work begun: prompts, hand-overs or images"),
    "queue_us": ("queue_seconds", "Time that those waited at the actor before they began"),
    "steps": ("steps", "Steps of the model"),
    "busy_us": ("busy_seconds", "Time spent in steps; its rate is the busy fraction"),
    "check_rounds": ("check_rounds", "Rounds of canary and scrubbing that were completed"),
    "check_us": ("check_seconds", "Time that those took"),
    "preemptions": ("preemptions", "Requests that lost their KV blocks to earlier ones"),
    "transfers": ("transfers", "Moves of KV or embeddings through the store"),
    "transfer_us": ("transfer_seconds", "Time that those took"),
    "prefix_queries": ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache"),
    "prefix_hits": ("prefix_cache_hits", "Prompt tokens found there"),
    "embedding_queries": ("embedding_cache_queries", "Images looked up in the store"),
    "embedding_hits": ("embedding_cache_hits", "Images found there"),
}
SERIES = Series(_GAUGES, _TOTALS)
