"""Run a bundle on frames from your own capture loop. An image model and a video model work alike.

python examples/capture_loop.py exports/vit clip.mp4
"""

import json
import sys

import av

import vitexport

if len(sys.argv) != 3:
    sys.exit(__doc__)
bundle, video = sys.argv[1:]

with vitexport.load(bundle) as model, av.open(video) as capture:
    session = model.session(top=1)
    for frame in capture.decode(video=0):
        pixels = frame.to_ndarray(format="bgr24")  # As OpenCV and most cameras' libraries give them.
        if result := session.push(pixels, time=frame.time, bgr=True):
            print(json.dumps(result.to_dict()))
