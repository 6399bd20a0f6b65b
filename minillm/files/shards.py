"""How the files of a split model are named."""

import re

SHARD_NAME = re.compile(
    r"(?P<stem>.*)-[0-9]{5}-of-(?P<count>(?!00000)[0-9]{5})(?P<suffix>\.gguf)?", re.DOTALL | re.IGNORECASE
)


def shard_names(name: str) -> list[str]:
    """The names of all the model's files in order, given any one of them."""
    shard = SHARD_NAME.fullmatch(name)
    if not shard:
        return [name]
    stem, count, suffix = shard.groups("")
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]
