"""From what a user calls a model to a GGUF file: folders, the Hugging Face hub, and conversion."""
