"""KV that survives its engine: which blocks are committed, and which must be checked first."""
