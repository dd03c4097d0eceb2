"""What all accelerators share, apart from their operators. Only some modules here load torch."""
