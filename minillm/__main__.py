"""The `minillm` program."""

import sys


def main() -> None:
    try:
        from minillm import commands  # here, so that Ctrl-C during the import prints no traceback

        commands.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
