"""An actor runtime after Erlang/OTP. It knows nothing of models."""

__version__ = "0.2.0"
