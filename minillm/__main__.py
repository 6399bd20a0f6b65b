"""The `minillm` program."""

import gc
import sys
import threading

from minillm.startup import OBJECTS_A_COLLECTION


def main() -> None:
    # After its start, a server or a chat must collect garbage as usual.
    started = threading.Timer(1, gc.set_threshold, gc.get_threshold())
    started.daemon = True
    started.start()
    gc.set_threshold(OBJECTS_A_COLLECTION)
    try:
        from minillm import commands  # here, so that Ctrl-C during the import prints no traceback

        commands.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
