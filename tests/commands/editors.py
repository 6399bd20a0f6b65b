"""The ways in which another program saves a file that a batch is writing."""

import sys
from pathlib import Path


def replace(path):
    (saved := path.with_name("saved")).write_bytes(path.read_bytes())
    saved.replace(path)


def cut_back(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


SAVES = [cut_back] + [replace, Path.unlink] * (sys.platform != "win32")  # which keeps an open file in its place
