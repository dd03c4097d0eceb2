"""Canaries and scrubbing: what encoders and engines share."""
