"""The devices: each module implements the operations of `base.Backend`."""
