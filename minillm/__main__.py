"""The `minillm` program."""

import gc
import sys


def main() -> None:
    gc.set_threshold(100_000)  # a start makes many objects and little garbage
    try:
        from minillm import commands  # here, so that Ctrl-C during the import prints no traceback

        commands.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
