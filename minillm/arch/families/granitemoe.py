"""Granite with experts."""

from minillm.arch.families import granite

read = granite.read
