"""What runs in the supervisor: the child specs, the restart policy and planned changes."""
