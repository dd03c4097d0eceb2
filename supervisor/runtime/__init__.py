"""What runs inside an actor's process."""
