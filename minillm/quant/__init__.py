"""Tensor types and block formats, described as data."""
