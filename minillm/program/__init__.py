"""A forward pass as data: the operations, and the programs that they make up."""

from minillm.program.graph import Program as Program
from minillm.program.graph import output_rows as output_rows
from minillm.program.operations import *  # noqa: F403
from minillm.program.rotation import Rotation as Rotation
