"""Memory that may outlive its worker: what a runner asks of it, and how it is checked."""
