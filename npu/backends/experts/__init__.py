"""The operators of a mixture of experts, in plain torch. Back ends override them."""
