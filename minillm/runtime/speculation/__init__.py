"""Speculation: a step checks guessed tokens along with its own, and so can give several for one read of the weights.

Each token is sampled as it always is, and a guess is kept only where it equals that sample. So nothing here, not even
the timings that it goes by, can change the text.
"""
