"""Five failures that were reported against other servers, staged against Vigil."""
