"""Headless Chromium, for the report's tests and benchmark."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

PROGRAM = shutil.which("chromium-headless-shell") or shutil.which("chromium")


@contextmanager
def chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=PROGRAM) as browser:
        yield browser
