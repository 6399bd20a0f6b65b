"""Hugging Face checkpoints and PEFT adapters, converted to GGUF."""
