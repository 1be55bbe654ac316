import os

import pytest


def absent(reason):
    """Skip a test that needs more than pip installs. `.ci/run` provides all of it, so there it fails."""
    (pytest.fail if os.environ.get("VITEXPORT_TESTS_NO_SKIP") else pytest.skip)(reason)
