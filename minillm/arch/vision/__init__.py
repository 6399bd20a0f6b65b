"""From a projector file (mmproj) to the Program that turns a picture's pixels into rows for a decoder."""

from minillm.arch.parameters import FileTensors
from minillm.arch.spec import ModelSpec
from minillm.arch.vision.keys import VisionKeys, projector_type
from minillm.arch.vision.pixels import Tile
from minillm.arch.vision.projector import Projector
from minillm.arch.vision.types import TYPES
from minillm.errors import ModelError
from minillm.files.gguf import GgufFile

__all__ = ["TYPES", "Projector", "Tile", "is_projector", "read_projector"]


def is_projector(file: GgufFile) -> bool:
    """For images: some files of this architecture hold only an audio encoder."""
    metadata = file.metadata
    return metadata.get("general.architecture") == "clip" and metadata.get("clip.has_vision_encoder") is not False


def read_projector(file: GgufFile, decoder: ModelSpec) -> Projector:
    """Check every key and tensor, and that the projector is this decoder's."""
    if not is_projector(file):
        raise ModelError(f"{file.path} is not a vision projector; give the file that has mmproj in its name")
    try:
        if (name := projector_type(file.metadata)) not in TYPES:
            raise ModelError(f"its type is {name[:40]!r}, and minillm runs {', '.join(TYPES)}")
        shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
        return TYPES[name](VisionKeys(file.metadata, shapes), FileTensors(file), decoder)
    except ModelError as error:
        raise ModelError(f"the projector {file.path} cannot be used: {error}") from None
