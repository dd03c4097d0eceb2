"""An actor runtime after Erlang/OTP. It knows nothing of models."""
