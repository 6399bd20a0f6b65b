"""A start makes many objects and little garbage, so Python's usual collections would take a tenth of its time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_A_COLLECTION = 100_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """The program's own setting comes back afterwards, even where threads overlap in this."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < OBJECTS_A_COLLECTION:
        yield
        return
    try:
        gc.set_threshold(OBJECTS_A_COLLECTION)
        yield
        if not gc.get_freeze_count():  # what the program has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # all is now in the oldest generation, and no young collection walks it
    finally:
        gc.set_threshold(*usual)
