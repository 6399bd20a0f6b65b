"""Lets `python cli.py run ...` work in a checkout."""

from minillm.__main__ import main

if __name__ == "__main__":
    main()
