"""What `offload` and `paged` accept."""

import os
import re

import torch

_OnePlace = str | os.PathLike[str] | torch.device
Place = _OnePlace | tuple[str | torch.device, str | os.PathLike[str]]
# These are more likely meant as a device or a switch than as the name of a new folder.
_NOT_A_FOLDER = (
    r"((cpu|cuda|gpu|xpu|mps|npu|hpu|xla|meta)\s*(:.*)?|\d+"
    r"|none|null|true|false|yes|no|on|off|auto|disk|nvme|ssd|host|ram|memory)?"
)


def _to_one_place(place: object) -> bytes | None:
    if isinstance(place, torch.device) and place.type == "cpu":
        return b"cpu"
    if isinstance(place, os.PathLike):
        return os.fsencode(os.path.abspath(os.path.expanduser(place)))  # even one that is called cpu
    if isinstance(place, str):
        word = place.strip().lower()
        if word == "cpu":
            return b"cpu"
        if not re.fullmatch(_NOT_A_FOLDER, word) and "\0" not in word:
            return os.fsencode(os.path.expanduser(place))
    return None


def to_places(place: object) -> tuple[bytes, bytes | None] | None:
    """The first place and the folder for what that has no room for, or None if `place` names none."""
    if not isinstance(place, tuple | list):
        first = _to_one_place(place)
        return None if first is None else (first, None)
    places = [_to_one_place(each) for each in place]
    is_pair = len(places) == 2 and places[0] == b"cpu" and places[1] not in (None, b"cpu")
    return (b"cpu", places[1]) if is_pair else None
