from typing_extensions import Self

from . import checkpoint as checkpoint
from . import custom_functions as custom_functions
from . import functional as functional
from . import interpreter as interpreter
from . import modules as modules
from . import paging as paging
from . import profile as profile
from . import scope as scope

torch_version: str

class Block:
    """A context manager that Ctrl-C can't leave open. Subclasses define `_open()`, which returns a guard or `None`."""

    def __enter__(self) -> Self: ...
    def __exit__(self, error_type: object, error: object, traceback: object, /) -> None: ...
