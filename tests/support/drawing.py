"""Images and clips, made on the spot."""

import struct
import zlib
from fractions import Fraction

import av
import numpy as np
from PIL import Image


def blobs(seed, size=(96, 80)):
    """Smooth colour, different for every seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write_folder(folder, count, first_seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(first_seed, first_seed + count):
        blobs(seed).save(folder / f"{seed:03}.png")
    return folder


def write_png(path, values):
    """Pillow writes no 16-bit colour."""
    channels = values.shape[2] if values.ndim == 3 else 1
    header = struct.pack(">IIBB3x", *values.shape[1::-1], 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows, 1), b"IEND"]
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def write_video(path, images, milliseconds=None, codec="libx264", pixels="yuv420p", rotation=0, options=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, options={"crf": "5", "bf": "0"} | (options or {}))
        stream.width, stream.height = images[0].size
        stream.pix_fmt = pixels
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            frame.pts = milliseconds[index] if milliseconds else 100 * index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_clip(path, images, codec, pixels="yuv420p", container_format=None, options=None, matrix=None):
    """At 25 frames a second, which every container and codec can state."""
    quality = {
        "qmin": "1",
        "qmax": "10",
        "crf": "10",
        "x265-params": "log-level=none:pools=none:frame-threads=1",
    }
    with av.open(str(path), "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=25, options=quality | (options or {}))
        stream.width, stream.height = images[0].size
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else pixels
        if matrix:
            stream.set_display_rotation(*matrix)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_with_sound(path, video="libx264", audio="aac", frames=100, **muxer_options):
    """At 25 frames a second. The sound goes on for 1.2 s after them."""
    image = blobs(0, (64, 48))
    with av.open(str(path), "w", options=muxer_options) as container:
        picture = container.add_stream(video, rate=25, width=64, height=48, options={"g": "20"})
        sound = container.add_stream(audio, rate=48000, layout="mono", bit_rate=32000)
        for index in range(frames + 30):
            if index < frames:
                frame = av.VideoFrame.from_image(image.rotate(2 * index))
                frame.pts = index
                container.mux(picture.encode(frame))
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 1920), np.int16), layout="mono")
            samples.sample_rate, samples.pts = 48000, 1920 * index
            container.mux(sound.encode(samples))
        container.mux([*picture.encode(), *sound.encode()])
    return path


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float))
