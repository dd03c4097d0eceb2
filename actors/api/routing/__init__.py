"""Chooses the replica that gets a piece of work."""
