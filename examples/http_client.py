"""Send `vitexport serve` an image, then read some of its cameras' results. It needs only Python itself.

python examples/http_client.py http://127.0.0.1:8000 calibration/cat.jpg
"""

import json
import os
import sys
from itertools import islice
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

if len(sys.argv) != 3:
    sys.exit(__doc__)
server, image = sys.argv[1:]
headers = {"Authorization": f"Bearer {os.environ.get('VITEXPORT_TOKEN', '')}"}


def call(path, body=None):
    try:
        return urlopen(Request(server.rstrip("/") + path, body, headers))
    except HTTPError as error:
        sys.exit(f"{error.code}: {json.load(error)['error']}")


print(json.load(call("/predict?top=3", Path(image).read_bytes())))

if json.load(call("/health"))["cameras"]:
    with call("/events") as lines:
        events = (line.removeprefix(b"data:") for line in lines if line.startswith(b"data:"))
        for event in islice(events, 5):
            print(json.loads(event))
