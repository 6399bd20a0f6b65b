"""Compile the Vulkan shaders to the SPIR-V that is committed, so that installing minillm needs no compiler.

    python tools/compile_shaders.py [GLSLC]

glslc must know GL_KHR_cooperative_matrix: conda-forge's `shaderc` does, and Debian 12's does not.
"""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

SHADERS = Path(__file__).parent.parent / "minillm" / "backends" / "vulkan" / "shaders"
FLAGS = ("--target-env=vulkan1.2", "-O")


def targets(folder: Path) -> dict[str, tuple[str, ...]]:
    """Each SPIR-V file's source and flags."""
    found = {source.stem: (source.name, *FLAGS) for source in sorted(folder.glob("*.comp"))}
    for macro in ("ROUTED", "COOPMAT"):
        found |= {
            f"{name}_{macro.lower()}": (*arguments, f"-D{macro}")
            for name, arguments in found.items()
            if f"#ifdef {macro}" in (folder / arguments[0]).read_text()
        }
    return {f"{name}.spv": arguments for name, arguments in found.items()}


def with_includes(source: Path) -> str:
    return re.sub(r'#include "(.+)"', lambda match: with_includes(source.with_name(match[1])), source.read_text())


def manifest(folder: Path) -> str:
    """Ties each SPIR-V file to what it was made from, so that a test can tell a stale one without a compiler."""
    lines = []
    for name, arguments in targets(folder).items():
        recipe = " ".join(arguments) + with_includes(folder / arguments[0])
        digest = hashlib.sha256(recipe.encode() + (folder / "spirv" / name).read_bytes())
        lines.append(f"{digest.hexdigest()[:32]} {name}\n")
    return "".join(lines)


def main(glslc: str = "glslc") -> None:
    (SHADERS / "spirv").mkdir(exist_ok=True)
    for name, arguments in targets(SHADERS).items():
        subprocess.run([glslc, *arguments, "-o", f"spirv/{name}"], cwd=SHADERS, check=True)
    (SHADERS / "spirv" / "manifest.txt").write_text(manifest(SHADERS))


if __name__ == "__main__":
    main(*sys.argv[1:])
