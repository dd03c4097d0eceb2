"""A worker's side of its keeper."""
