"""`minillm rerank`: texts in the order of their relevance to a query."""

import heapq
import json
from contextlib import closing
from functools import partial
from operator import itemgetter
from typing import Annotated, Literal

import typer

from minillm.commands import options as shared
from minillm.commands.terminal import show
from minillm.commands.texts import LOADING, Files, Loading, Texts, Truncate
from minillm.errors import InputError

_OUTPUT_HELP = "A score, a tab and a text a line; a JSON object a line; or one list of those."


@shared.with_groups
def rerank(
    model_name: shared.ModelName,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="What the texts should answer.")],
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", help="The texts.")] = None,
    files: Files = None,
    top_n: Annotated[int | None, typer.Option("-n", "--top-n", min=1, help="Print only the best so many.")] = None,
    output: Annotated[Literal["text", "jsonl", "json"], typer.Option("-o", "--output", help=_OUTPUT_HELP)] = "text",
    truncate: Truncate = False,
    loading: Loading = LOADING,
) -> None:
    """Print texts with their scores, the most relevant to a query first.

    With no TEXT and no file, it reads a text a line from a pipe. Empty lines are left out.

    \b
    minillm rerank cross-encoder/ms-marco-MiniLM-L6-v2 "What do cats eat?" "Cats eat fish." "Paris is large."
    minillm rerank cross-encoder/ms-marco-MiniLM-L6-v2 "What do cats eat?" -f passages.txt -n 3
    """
    if not query.strip():
        raise InputError("the query is empty")
    given = Texts(texts, files, truncate, "rank")
    with closing(loading.load(model_name)) as runtime:
        ranker = runtime.embedder("reranking")
        batches = given.batches(partial(ranker.frame, truncate=truncate, query=query), ranker.limit, progress=True)
        scored = (
            (text, score)
            for batch in batches
            for (text, _), score in zip(batch, ranker.score([pair for _, pair in batch]).tolist(), strict=True)
        )
        found = ((score, index, text) for index, (text, score) in enumerate(scored) if text.strip())
        best = heapq.nlargest(top_n, found, itemgetter(0)) if top_n else sorted(found, key=itemgetter(0), reverse=True)
    results = [{"index": index, "relevance_score": score, "document": {"text": text}} for score, index, text in best]
    if output == "text":
        show("".join(f"{score:.4f}\t{' '.join(text.splitlines())}\n" for score, _, text in best))
    else:
        show("".join(json.dumps(each) + "\n" for each in ([results] if output == "json" else results)))
