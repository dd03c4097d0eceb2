"""What an incarnation leaves to its successor: state in another actor, and a warm standby."""
