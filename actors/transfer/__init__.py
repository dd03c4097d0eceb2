"""The tensor store: a shared-memory arena, its leases, and the client that workers use."""
