"""Qwen3 with experts."""

from minillm.arch.families import qwen3

read = qwen3.read
