"""The answer in OpenAI's JSON, whole or streamed."""
