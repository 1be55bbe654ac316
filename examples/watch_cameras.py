"""Say when what a camera sees changes. All the cameras share one classifier or detector.

python examples/watch_cameras.py exports/vit rtsp://door.local/stream csi://0
"""

import sys
import time
from contextlib import suppress

import vitexport

if len(sys.argv) < 3:
    sys.exit(__doc__)
bundle, *cameras = sys.argv[1:]
last_seen = {}

with vitexport.load(bundle) as model, suppress(KeyboardInterrupt):
    for result in model.stream(*cameras, top=1, threshold=0.5):
        if result.error:  # The others go on, and this one is tried again.
            print(result.error, file=sys.stderr)
            continue
        seen = sorted({each.label for each in result.boxes or result.top})
        if seen != last_seen.get(result.camera):
            last_seen[result.camera] = seen
            when = time.strftime("%H:%M:%S", time.localtime(result.timestamp))
            print(f"{when} camera {result.camera}: {'; '.join(seen) or 'nothing'}", flush=True)
