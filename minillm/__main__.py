"""The `minillm` program."""

import gc
import sys
import threading


def main() -> None:
    # A start makes many objects and little garbage. A server or a chat must then collect as usual.
    started = threading.Timer(1, gc.set_threshold, gc.get_threshold())
    started.daemon = True
    started.start()
    gc.set_threshold(100_000)
    try:
        from minillm import commands  # here, so that Ctrl-C during the import prints no traceback

        commands.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
