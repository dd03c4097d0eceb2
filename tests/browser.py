"""Headless Chromium, which reaches nothing but loopback."""

import os
import shutil
from contextlib import contextmanager
from functools import partial

import pytest

from supervisor.process.linux import die_with_parent
from tests.e2e.harness import until

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",  # so that it ends with its driver
    "--window-size=1280,1000",
)


@contextmanager
def chromium(profile):
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for flag in (*_FLAGS, *as_root, f"--user-data-dir={profile}"):
        options.add_argument(flag)
    # Given the driver's path, selenium downloads nothing.
    tied = {"preexec_fn": partial(die_with_parent, os.getpid())}
    with webdriver.Chrome(options, webdriver.ChromeService(driver, popen_kw=tied)) as browser:
        yield browser


class Page:
    """What a person sees in the browser."""

    def __init__(self, browser):
        self.browser = browser

    def text(self, selector):
        script = "return document.querySelector(arguments[0])?.innerText ?? ''"
        return self.browser.execute_script(script, selector)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    async def shows(self, selector, words):
        """Waits for the words, and returns the element's class at that moment."""
        script = """const node = document.querySelector(arguments[0]);
            return node?.innerText.includes(arguments[1]) && [node.className]"""
        try:
            return (await until(lambda: self.browser.execute_script(script, selector, words)))[0]
        except AssertionError:
            log = self.browser.get_log("browser")
            pytest.fail(f"no {words!r} in {selector}:\n{self.text('body')}\n{log}")
