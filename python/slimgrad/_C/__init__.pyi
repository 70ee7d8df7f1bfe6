from . import checkpoint as checkpoint
from . import functional as functional
from . import modules as modules
from . import profile as profile
from . import scope as scope

torch_version: str
