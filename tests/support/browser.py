"""Headless Chromium that can reach loopback and files, and nothing else."""

import os
import shutil
from contextlib import contextmanager

import pytest

from tunekit.system.clock import wait_until

_FLAGS = [
    "--headless",
    "--window-size=1500,900",
    "--no-first-run",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-crash-reporter",
    "--disable-dev-shm-usage",
    "--enable-unsafe-swiftshader",  # WebGL, for parallel coordinates, without a GPU.
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on the PATH (Debian: chromium, chromium-driver)")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in [*_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.set_page_load_timeout(90)
        # MLflow's assistant panel would have its server look for language models on this machine.
        browser.execute_cdp_cmd("Network.enable", {})
        browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*/mlflow/assistant/*"]})
        yield browser


def text_of(browser):
    return browser.execute_script("return document.body.innerText")


def wait_for_text(browser, *texts):
    assert wait_until(lambda: all(text in text_of(browser) for text in texts), 60), text_of(browser)
