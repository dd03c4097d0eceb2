"""Generated tokens become text, and then OpenAI's JSON, whole or streamed."""
