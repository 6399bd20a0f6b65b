"""Lets `python cli.py run ...` work in a checkout."""

from minillm.commands import main

if __name__ == "__main__":
    main()
