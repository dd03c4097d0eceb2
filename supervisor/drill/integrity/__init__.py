"""The faults that make a worker compute wrong numbers."""
