"""Prints a line for each file: the bound on its memory, and what preparing it really took. Linux only.

Arguments: the preprocessing as JSON, and the files. One whose name starts with "fast" is decoded so.
"""

import os
import re
import sys
from pathlib import Path

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.media.cost import decoding_bytes
from vitexport.media.encoded import Encoded
from vitexport.media.fast import Fast
from vitexport.predict.jobs import Sampler


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


recipe = Preprocessing.model_validate_json(sys.argv[1])
for name in sys.argv[2:]:
    file = Encoded(Path(name).read_bytes())
    fast = Fast(photos=Path(name).name.startswith("fast"))
    bound = decoding_bytes(file, recipe, fast)
    if child := os.fork():  # Or it would reuse memory that the last file has freed.
        os.waitpid(child, 0)
        continue
    code, before = resident("RssFile"), resident("VmRSS")
    Sampler(recipe, fast=fast).prepare(file)
    print(bound, resident("VmHWM") - before - (resident("RssFile") - code), flush=True)  # noqa: T201
    os._exit(0)
