"""Decides which of an output file's answers a batch keeps: those that it would give again."""

import json
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from minillm.errors import InputError
from minillm.server.batch import IMAGE_BITS, Batch, Job
from minillm.server.batch_identity import Run
from minillm.server.batch_output import Kept, Stored
from minillm.storage import cache_folder

_ADDED_BYTES = range(0, 1 << 15, 32)  # by keys that conversion has since gained; GGUF pads its header to 32


class Format1(NamedTuple):
    """What format 1 hashed. It has no record of the model's content, -c or --cache-type."""

    model: Path
    generates: bool
    options: dict[str, Any]
    others: tuple[Any, ...]  # --system, --raw, the template, --reasoning and --lora

    def hashes(self, limits: Iterable[int]) -> dict[str, int]:
        """The hash that it gave this run under each value of -n."""
        given = {name: value for name, value in self.options.items() if value is not None}
        # A cached conversion may have been redone. An embedder that gained keys gives other vectors, and must not pass.
        is_conversion = self.generates and self.model.parent == cache_folder() / "models"
        size, found = self.model.stat().st_size, {}
        for limit, added in product(limits, _ADDED_BYTES if is_conversion else [0]):
            choices = self.model.name, size - added, sorted((given | {"max_tokens": limit}).items()), *self.others
            found[xxhash.xxh32_hexdigest(ascii(choices).encode())] = limit
        return found


def resume(
    batch: Batch,
    jobs: Callable[[], Iterable[Job]],
    path: Path,
    run: Run,
    blind: Run,
    format1: Format1,
    stored: dict[int, Stored],
) -> Kept:
    """Tells `batch` what is done. Nothing is given up unless the whole file belongs to this input and this run.

    `blind` is this run without its projector. Such a run answered no line with an image, so its answers stand.
    """
    remedy = f"give another -o, or delete {path} to start again"
    old = [each for each in stored.values() if isinstance(each.run, str)]
    likely = {-1, run.max_tokens, *(each.generated_tokens for each in old if each.is_cut)}  # values of its -n
    limits = format1.hashes(likely) if old else {}
    runs: dict[Run | str, Run] = {each: run._replace(max_tokens=limit) for each, limit in limits.items()}
    for each in {answer.run for answer in stored.values()}:
        if isinstance(each, Run):
            runs[each] = each._replace(flags=run.flags) if each.flags == blind.flags else each
        earlier = runs.get(each)
        if difference := run.difference(earlier) if earlier else "another model or other flags":
            raise InputError(f"{path} holds answers from {difference}; {remedy}")

    kept, unmatched, lines = dict[int, tuple[int, Any]](), dict(stored), iter(jobs())
    changed: dict[int, Job] = {}  # lines with images and no answer, by the part of the key that no image changes
    while unmatched and (job := next(lines, None)):
        key = job.key if job.key in unmatched else job.format1_key
        if job.has_images and key not in unmatched:
            changed[job.key >> IMAGE_BITS] = job
        if not (answer := unmatched.pop(key, None)) or _has_more_room(answer, runs[answer.run], run):
            continue
        custom_id = json.loads(job.line.text()).get("custom_id", job.custom_id)  # request-N follows its line
        if isinstance(answer.run, str) and answer.is_cut and batch.is_structured(job):  # format 1 called it an answer
            continue
        try:
            batch.keep(job.key, custom_id)
        except InputError as error:
            raise InputError(f"line {job.line.number}: {error}; give it one of its own") from None
        kept[key] = job.key, custom_id
    for key in [*unmatched]:
        if job := changed.pop(key >> IMAGE_BITS, None):
            if job.image_error:  # as when run from another folder, which must not cost every answer
                raise InputError(
                    f"line {job.line.number}: {job.image_error}; restore the image, or remove its answer from {path}"
                )
            del unmatched[key]
    if unmatched:
        raise InputError(
            f"{path} holds answers to lines that this input lacks, such as "
            f"{next(iter(unmatched.values())).custom_id!r:.100}; remove their records, {remedy}"
        )
    return kept


def _has_more_room(answer: Stored, earlier: Run, run: Run) -> bool:
    """Whether it reached a limit that has since been raised. A text to embed may have been truncated to the context."""
    reached_n = earlier.most_tokens <= answer.generated_tokens <= earlier.most_tokens * answer.choices
    reached_c = answer.total_tokens >= earlier.context
    raised = (reached_n and run.most_tokens > earlier.most_tokens) or (reached_c and run.context > earlier.context)
    return raised and (answer.is_cut or not answer.choices)
