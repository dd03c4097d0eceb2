"""The links between processes, and the messages between the supervisor and an actor."""
