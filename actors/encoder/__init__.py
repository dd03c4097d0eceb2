"""Image bytes to embeddings."""
