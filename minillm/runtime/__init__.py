"""From a loaded model to tokens: sequences, requests, and the one loop that steps them."""
