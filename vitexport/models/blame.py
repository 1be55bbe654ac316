"""Where in the user's own code an error arose."""

import sysconfig
import traceback
from pathlib import Path

_NOT_THE_USERS = (
    *(sysconfig.get_path(part) for part in ("stdlib", "purelib")),
    str(Path(__file__).parents[1]),
    "<",
)


def users_line(error: BaseException) -> str:
    """Such as " at line 12 of model.py", or nothing if the error never left the libraries."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_NOT_THE_USERS) and "site-packages" not in frame.filename
    ]
    return f" at line {frames[-1].lineno} of {Path(frames[-1].filename).name}" if frames else ""
