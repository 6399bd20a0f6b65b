"""What the measuring commands compute: speed, perplexity, tuning and a file's summary."""
