"""GStreamer's own RTSP server on loopback: H.264, behind a password.

This runs in Debian's Python, which has the bindings. Arguments: the port or 0, the password, and the caps.
"""

import sys

import gi

gi.require_version("Gst", "1.0")
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer  # noqa: E402

Gst.init(None)
factory = GstRtspServer.RTSPMediaFactory()
factory.set_launch(
    f"videotestsrc is-live=true pattern=ball ! video/x-raw,format=I420,{sys.argv[3]} ! "
    "x264enc tune=zerolatency speed-preset=ultrafast key-int-max=5 ! rtph264pay name=pay0 config-interval=1"
)
rights = GstRtspServer.RTSPPermissions()
for right in ("media.factory.access", "media.factory.construct"):
    rights.add_permission_for_role("viewer", right, True)
factory.set_permissions(rights)
token, auth = GstRtspServer.RTSPToken(), GstRtspServer.RTSPAuth()
token.set_string("media.factory.role", "viewer")
auth.add_basic(GstRtspServer.RTSPAuth.make_basic("admin", sys.argv[2]), token)

server = GstRtspServer.RTSPServer(address="127.0.0.1", service=sys.argv[1])
server.set_auth(auth)
server.get_mount_points().add_factory("/camera", factory)
server.attach(None)
print(server.get_bound_port(), flush=True)  # noqa: T201
GLib.MainLoop().run()
