"""Measures what the general route costs each type that has no kernels of its own. Needs llama-cpp-python.

python tools/general_route.py HuggingFaceTB/SmolLM2-135M-Instruct:F16
"""

import ctypes
import sys
from pathlib import Path

import llama_cpp
import numpy as np

from minillm.errors import ModelError
from minillm.files.gguf import read_gguf
from minillm.hub.sources import resolve
from minillm.quant.formats import FAST_TYPES
from minillm.quant.types import TYPES
from minillm.quant.weights import Weights

TENSOR = "blk.0.ffn_down.weight"
NOT_FOR_WEIGHTS = ("Q8_1", "Q8_K")


def quantise(values, kind):
    """By llama.cpp, with every column equally important."""
    rows, columns = values.shape
    data, importance = np.zeros((rows, kind.row_bytes(columns)), np.uint8), np.ones(columns, np.float32)
    chunk = ctypes.CDLL(next(Path(llama_cpp.__file__).parent.glob("lib/*ggml-base.*"))).ggml_quantize_chunk
    chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    chunk(kind.id, values.ctypes.data, data.ctypes.data, 0, rows, columns, importance.ctypes.data)
    return Weights(TENSOR, kind, columns, data)


def main():
    values = read_gguf(resolve(sys.argv[1])).tensors[TENSOR].weights().to_floats()
    print("| Type | Bits a weight in the file | Memory, times the file | The type's own error | Error added |")
    print("|---|---|---|---|---|")
    for kind in TYPES.values():
        if kind.block_size == 1 or kind.name in (*FAST_TYPES, *NOT_FOR_WEIGHTS):
            continue
        stored = quantise(values, kind)
        try:
            exact, routed = stored.to_floats(), stored.in_fast_type()
        except ModelError:
            print(f"| {kind.name} | refused |")
            continue
        own, added = (np.linalg.norm(x - exact) / np.linalg.norm(values) for x in (values, routed.to_floats()))
        bits, growth = 8 * kind.block_bytes / kind.block_size, routed.data.nbytes / stored.data.nbytes
        print(f"| {kind.name} | {bits:.2f} | {growth:.1f} | {own:.0%} | {added:.2%} |")


if __name__ == "__main__":
    main()
