"""Sustained faults: repeated kills, frozen auxiliary processes and floods."""
