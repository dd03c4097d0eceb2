"""Finds requests that were lost, are starved, or kill actors."""
