"""From messages to a prompt, and from an answer's tokens to its reasoning, content and tool calls."""
