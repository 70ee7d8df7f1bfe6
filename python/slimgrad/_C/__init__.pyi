from . import modules as modules

torch_version: str
