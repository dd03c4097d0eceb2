"""The parts of `doctor --full` that need torch. Each runs in a process of its own."""
