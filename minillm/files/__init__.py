"""Model files: reading GGUF, fetching from the hub, and converting safetensors."""
