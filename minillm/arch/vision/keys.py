"""A projector file's keys, read with bounds, and the sizes that only its tensors state."""

from collections.abc import Mapping

import numpy as np

from minillm.arch.keys import MAX_COUNT, Keys
from minillm.arch.parameters import TensorShape
from minillm.errors import ModelError
from minillm.files.metadata import Metadata
from minillm.quant.weights import Floats


def projector_type(metadata: Metadata) -> str:
    """A file that also holds an audio encoder names each one's type apart."""
    return metadata.text("clip.vision.projector_type", "") or metadata.text("clip.projector_type", "")


class VisionKeys(Keys):
    """Names are given without "clip.vision."."""

    def __init__(self, metadata: Metadata, shapes: Mapping[str, TensorShape]) -> None:
        implied = {"general.architecture": "clip.vision", "clip.vision.context_length": MAX_COUNT}
        super().__init__(Metadata(metadata | implied), {})
        self.shapes = shapes

    def text(self, key: str, default: str) -> str:
        return self._metadata.text(self._full(key), default)

    def colour(self, key: str, least: float) -> Floats:
        """A number for each of red, green and blue."""
        values = self._metadata.array(self._full(key)).astype(np.float32)
        if values.shape != (3,) or not ((least <= values) & (values <= 255)).all():
            raise ModelError(f"{self._full(key)} must hold three numbers from {least} to 255")
        return values

    def size(self, tensor: str, axis: int, default: int = 1) -> int:
        """The tensor's whole shape is checked when it is asked for."""
        shape = self.shapes.get(tensor, ())
        return shape[axis] if axis < len(shape) else default
