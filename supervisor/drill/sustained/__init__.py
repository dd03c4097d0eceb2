"""Trouble that goes on: repeated faults, frozen auxiliary processes and floods."""
