"""OpenAI's API: its requests and its responses."""
