"""Starts its own tree, puts it under load, injects faults, and checks what the clients saw."""
