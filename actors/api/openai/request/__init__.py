"""The bodies of requests, read and checked so that no value can harm an engine."""
