"""Moves a running server to another conf or model, as OTP upgrades a release."""
