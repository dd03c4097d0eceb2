"""The bytes that the API holds for its clients, within api.max_memory_mb."""
