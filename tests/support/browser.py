"""A real Chromium, which can reach only loopback."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.optional import absent

PHONE = {"width": 360, "height": 740}
_OFFLINE = ("--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        absent("chromium is not on the PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=_OFFLINE) as browser,
    ):
        yield browser
