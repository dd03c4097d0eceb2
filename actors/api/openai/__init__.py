"""OpenAI's chat and completions APIs, with vLLM's additions."""
