"""The admin port. The supervisor serves it, so it answers when every actor is down."""
