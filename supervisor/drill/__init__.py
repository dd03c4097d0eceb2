"""Starts a tree of its own, puts it under load, strikes it, and judges what the clients saw."""
