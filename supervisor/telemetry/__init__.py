"""Logs, events, metrics and incident folders."""
