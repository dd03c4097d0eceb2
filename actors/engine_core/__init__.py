"""One engine, in the roles prefill and decode."""
