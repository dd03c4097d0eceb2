"""Generated tokens become reasoning, content and tool calls. Nothing here knows an API dialect."""
