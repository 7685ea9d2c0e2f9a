"""Telling a fault in code from a mistake in the flags or the data."""

import dis
import traceback

from fastdg.train.method import Method
from fastdg.train.run import Run


def is_a_bug(error: BaseException) -> bool:
    """Whether a ValueError shows a fault in code, and not in the flags or the data.

    Before training, a method may refuse its settings or the data with a `raise` of its own or of fastdg's. Once
    training has begun, only reading the data can still find a mistake.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [frame.f_globals.get("__name__", "") for frame in frames]
    if not isinstance(error, ValueError):
        return False
    if any(frame.f_code is Run.train.__code__ or frame.f_code is Run.train_and_score.__code__ for frame in frames):
        return not [name for name in modules if name.startswith("fastdg.")][-1].startswith("fastdg.data.")
    own = {name for name, frame in zip(modules, frames, strict=True) if isinstance(frame.f_locals.get("self"), Method)}
    if not own:
        return False
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    assert last is not None
    on_purpose = last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return not (on_purpose and (modules[-1] in own or modules[-1].startswith("fastdg.")))
