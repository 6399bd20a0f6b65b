import gguf

from minillm.quant.types import TYPES_BY_ID


def test_the_table_equals_the_gguf_package():
    theirs = {int(kind): (int(kind), kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    # Either may be the newer, and know types that the other lacks.
    shared = theirs.keys() & TYPES_BY_ID.keys()
    assert {kind: tuple(TYPES_BY_ID[kind]) for kind in shared} == {kind: theirs[kind] for kind in shared}
    assert all(kind > max(TYPES_BY_ID) for kind in theirs.keys() - shared)
    assert len(shared) > 30
