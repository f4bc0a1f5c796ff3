"""Programs that a user's machine may lack. Where CI has installed them, a missing one is a failure."""

import os
import shutil

import pytest


def lacking(reason):
    (pytest.fail if os.environ.get("BITLOC_REQUIRE_TOOLS") else pytest.skip)(reason)


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or lacking(f"needs {names[0]} on PATH")
