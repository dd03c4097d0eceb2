"""An engine's canary and scrubbing, on each rank and for the whole replica."""
