"""Imports run one way."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import minillm

PACKAGE = Path(minillm.__file__).parent
# In each folder, a part may import only from earlier lines, and so never from a part beside it.
LAYERS = {
    "": [
        "errors progress rounding startup",
        "storage",
        "quant",
        "program picker files",
        "arch backends text",
        "convert images standin",
        "hub",
        "runtime",
        "api",
        "model measure server selftest",
        "tables",
        "__init__ commands",
        "__main__",
    ],
    "backends": ["top_k spans sources", "base", "reference", "harness", "cpu vulkan", "placement", "__init__"],
    "text": ["__init__ files tokenizer", "lines framing infill lengths grammar", "chat"],
    "backends.cpu": [
        "__init__ memory host",
        "quotas codegen",
        "native quantise top_k work state",
        "schedule step",
        "matrices",
        "plan",
        "ops",
        "engine erasure timing",
        "backend",
    ],
    "server": [
        "fields",
        "errors bodies content footprint offers recent",
        "service guards",
        "catalogue protocol batch_identity",
        "scores truncation",
        "log anthropic llama_server ollama openai batch_output",
        "cohere metrics",
        "app batch __init__",
        "batch_resume",
    ],
}


def module_named(name):
    """`minillm.a.b` or a name in it, as the parts of the module's path."""
    parts = name.split(".")[1:]
    while not (PACKAGE.joinpath(*parts).is_dir() or PACKAGE.joinpath(*parts).with_suffix(".py").exists()):
        parts.pop()
    # `minillm.Model` is not the module model.py, though some file systems would say so.
    parts = parts[:-1] if parts and parts[-1] != parts[-1].lower() else parts
    return (*parts, "__init__") if PACKAGE.joinpath(*parts).is_dir() else tuple(parts)


def imports(path):
    """Those inside functions and for type checkers too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


EDGES = {
    (path.relative_to(PACKAGE).with_suffix("").parts, module_named(name))
    for path in PACKAGE.rglob("*.py")
    for name in imports(path)
    if name.split(".")[0] == "minillm"
}


def graphs(edges):
    """For each folder, which of its modules and subfolders import which."""
    found = defaultdict(lambda: defaultdict(set))
    for source, target in edges:
        depth = next((at for at, (a, b) in enumerate(zip(source, target, strict=False)) if a != b), None)
        if depth is not None:
            found[".".join(source[:depth])][source[depth]].add(target[depth])
    return found


def check_for_cycles(edges):
    for graph in graphs(edges).values():
        TopologicalSorter(graph).prepare()


def test_no_modules_or_folders_form_a_cycle():
    check_for_cycles(EDGES)
    for wrong in [(("commands", "chat"), ("commands", "run")), (("files", "shards"), ("hub", "other"))]:
        with pytest.raises(CycleError):
            check_for_cycles(EDGES | {wrong})


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_point_down(folder):
    height = {part: number for number, line in enumerate(LAYERS[folder]) for part in line.split()}
    pairs = [(a, b) for a, targets in graphs(EDGES)[folder].items() for b in targets]
    assert pairs and [(a, b) for a, b in pairs if height[b] >= height[a]] == []


def test_the_top_has_few_loose_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 9


def test_the_thread_team_knows_no_operation():
    imported = {part for source, target in EDGES if "native" in source for part in target}
    assert imported and not imported & {"program", "ops", "matrices"}


def test_help_imports_nothing_heavy():
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from minillm.__main__ import main; main()"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True).splitlines()[-1].split()
    assert "typer" in modules and not {"numpy", "numba", "llvmlite", "jinja2", "huggingface_hub"} & set(modules)
