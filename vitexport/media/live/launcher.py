"""What `gst-launch-1.0 --verbose` does, for a pipeline that comes on stdin, with a NUL between its words.

gst-launch takes one only as arguments, which every user of the machine can read, passwords and all.
This is run as a script, and calls GStreamer's own library, so it needs no bindings.
"""

import ctypes
import sys
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

_NULL, _PLAYING = 1, 4
_END, _ERROR, _LATENCY = 1 << 0, 1 << 1, 1 << 19
_NANOSECONDS_BETWEEN_LOOKS = 100_000_000


class _Error(Structure):
    """GError."""

    _fields_ = (("domain", c_int), ("code", c_int), ("message", c_char_p))


class _Message(Structure):
    """The start of GstMessage: the fields of its GstMiniObject, and its type."""

    _fields_ = (
        ("class", c_size_t),
        ("counts_and_flags", c_int * 3),
        ("methods", c_void_p * 3),
        ("private_number", c_int),
        ("private_pointer", c_void_p),
        ("type", c_int),
    )


def run(words: list[bytes]) -> str | None:
    """Until the pipeline ends or is interrupted. It returns the error, if there is one."""
    gst, error = ctypes.CDLL("libgstreamer-1.0.so.0"), POINTER(_Error)()
    gst.gst_parse_launchv.restype = gst.gst_element_get_bus.restype = c_void_p
    gst.gst_bus_timed_pop_filtered.restype = POINTER(_Message)
    gst.gst_init(None, None)
    pipeline = c_void_p(gst.gst_parse_launchv((c_char_p * (len(words) + 1))(*words), byref(error)))
    if not error:
        gst.g_signal_connect_data(pipeline, b"deep-notify", gst.gst_object_default_deep_notify, None, None, 0)
        try:
            gst.gst_element_set_state(pipeline, _PLAYING)  # A failure is posted on the bus too.
            _follow(gst, pipeline, error)
        except KeyboardInterrupt:
            pass
        gst.gst_element_set_state(pipeline, _NULL)
    return error.contents.message.decode(errors="replace") if error else None


def _follow(gst: ctypes.CDLL, pipeline: c_void_p, error: Any) -> None:
    bus, kind = c_void_p(gst.gst_element_get_bus(pipeline)), 0
    while kind not in (_END, _ERROR):
        gst.g_main_context_iteration(None, False)
        wait = c_uint64(_NANOSECONDS_BETWEEN_LOOKS)
        if message := gst.gst_bus_timed_pop_filtered(bus, wait, _END | _ERROR | _LATENCY):
            kind = message.contents.type
            if kind == _LATENCY:
                gst.gst_bin_recalculate_latency(pipeline)
            elif kind == _ERROR:
                gst.gst_message_parse_error(message, byref(error), None)
            gst.gst_mini_object_unref(message)


if __name__ == "__main__":
    failure = run(sys.stdin.buffer.read().split(b"\0"))
    sys.exit(failure and f"ERROR: {failure}")
