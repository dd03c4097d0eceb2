"""The keeper, which owns weights and KV pools so that they outlive workers, and its client."""
