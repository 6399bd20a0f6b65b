"""A real server, for the benchmarks that need one."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread


@contextmanager
def serving(model: str, threads: int, parallel: int, *options: str) -> Iterator[tuple[str, int]]:
    """Its address and its process id."""
    flags = ["--port", "0", "--backend", "cpu", "-t", str(threads), "-np", str(parallel), *options]
    with subprocess.Popen([sys.executable, "-m", "minillm", "serve", model, *flags], stderr=subprocess.PIPE) as server:
        try:
            assert server.stderr
            url = next(match[0] for line in server.stderr if (match := re.search(rb"http://[\d.:]+", line)))
            Thread(target=server.stderr.read, daemon=True).start()  # or its log would fill the pipe
            yield url.decode(), server.pid
        finally:
            server.terminate()
