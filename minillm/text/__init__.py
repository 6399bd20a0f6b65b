"""Between text and token ids: tokenizers, chat templates and streaming."""
