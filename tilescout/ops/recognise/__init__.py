"""Read a user's definition as parts that the fast families serve.

PrimFunc -> reader -> stages -> forms -> parts
"""

from tilescout.ops.recognise.driver import recognise, unrecognised
from tilescout.ops.recognise.parts import Factors, Part
from tilescout.ops.recognise.reader import parameters
from tilescout.ops.recognise.stages import Buffer

__all__ = ["Buffer", "Factors", "Part", "parameters", "recognise", "unrecognised"]
