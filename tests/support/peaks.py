"""Prints a line for each file: the bound on its memory, and what preparing it really took. Linux only.

Arguments: the preprocessing as JSON, and the files. One whose name starts with "fast" is decoded so.
"""

import os
import re
import sys
from operator import methodcaller
from pathlib import Path

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.media.cost import decoding_cost
from vitexport.media.frames import Fast
from vitexport.media.kinds import Encoded
from vitexport.media.sources import Reader


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


preprocessing = Preprocessing.model_validate_json(sys.argv[1])
for name in sys.argv[2:]:
    file = Encoded(Path(name).read_bytes())
    reader = Reader([preprocessing], Fast(photos=Path(name).name.startswith("fast")))
    bound, _ = decoding_cost(file, reader)
    if child := os.fork():  # Or it would reuse memory that the last file has freed.
        os.waitpid(child, 0)
        continue
    code, before = resident("RssFile"), resident("VmRSS")
    next(reader.clips(reader.open(file), [0.5], methodcaller("pixels", preprocessing, reader.fast)))
    print(bound, resident("VmHWM") - before - (resident("RssFile") - code), flush=True)  # noqa: T201
    os._exit(0)
