"""Moves KV and embeddings between an engine and the store."""
