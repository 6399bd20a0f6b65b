"""Imports run one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import minillm

PACKAGE = Path(minillm.__file__).parent
# A part may import only from earlier lines, so never from a part beside it. Other modules stand at "*".
LAYERS = [
    {"errors", "progress", "rounding"},
    {"storage"},
    {"quant"},
    {"program", "picker", "files"},
    {"arch", "backends", "text"},
    {"*"},
    {"server", "selftest"},
    {"commands"},
    {"__main__"},
]
BACKENDS = ("minillm.backends.cpu", "minillm.backends.vulkan")


def layer(part):
    names = [part in parts for parts in LAYERS]
    return names.index(True) if any(names) else LAYERS.index({"*"})


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(path.stem for path in PACKAGE.iterdir() if path.name != "__pycache__"))
def test_imports_point_down(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        module = ".".join(path.relative_to(PACKAGE.parent).parts)
        for name in (name for name in imports(path) if name.startswith("minillm.")):
            other = name.split(".")[1]
            assert other == part or layer(other) < layer(part) or layer(other) == layer(part) == layer("*"), (
                path,
                name,
            )
            assert not (module.startswith(BACKENDS) and name.startswith(BACKENDS) and name[:20] != module[:20]), path


def test_help_imports_nothing_heavy():
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from minillm.commands import main; main()"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True).splitlines()[-1].split()
    assert "typer" in modules and not {"numpy", "numba", "llvmlite", "jinja2", "huggingface_hub"} & set(modules)
