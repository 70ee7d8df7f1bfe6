"""Operations that report a value and pass it on."""

import logging
from typing import Any

from ._pipes import Operation

__all__ = ["Log", "Logger"]

_logger = logging.getLogger(__name__)


class Logger(Operation):
    """Logs `name: value` through the standard `logging` module, at the level `log`: a number or a name."""

    def __init__(self, name: str, log: int | str = "INFO") -> None:
        level = logging.getLevelName(log) if isinstance(log, str) else log
        if not isinstance(level, int):
            raise ValueError(f"slimgrad.callbacks.Logger: {log!r} isn't a logging level. Pass one such as 'INFO'.")
        self.name = name
        self.level = level

    def forward(self, data: Any) -> Any:
        _logger.log(self.level, "%s: %s", self.name, data)
        return data


Log = Logger  # torchtraining uses both names
