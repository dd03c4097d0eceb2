"""Before a back end serves, each of its fused operators must agree with plain torch."""
