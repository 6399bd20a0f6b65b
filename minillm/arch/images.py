"""How a picture enters a decoder. `vision/` has the encoders that make its rows."""

from minillm.arch.parameters import Parameters
from minillm.program import Op, Overlay

IMAGE, IS_IMAGE = "image", "is image"  # the inputs that bring a picture's rows, and say which tokens have one


def with_images(x: Op, model: Parameters) -> Op:
    """A picture's tokens have the rows that its encoder made, in place of their embeddings."""
    return x if model.spec.pooling else Overlay(x, IMAGE, IS_IMAGE)
