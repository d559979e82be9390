"""Headless Chromium that can reach loopback and files, and nothing else."""

import os
import shutil
import uuid
from contextlib import contextmanager

import psutil
import pytest

from tunekit.system import processes
from tunekit.system.clock import wait_until

_MARK = "TUNEKIT_TEST_BROWSER"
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
    for flag in _FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    mark = uuid.uuid4().hex
    service = webdriver.ChromeService(driver, env=os.environ | {_MARK: mark})
    browser = webdriver.Chrome(options, service)
    try:
        browser.set_page_load_timeout(90)
        # MLflow's assistant panel would have its server look for language models on this machine.
        browser.execute_cdp_cmd("Network.enable", {})
        browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*/mlflow/assistant/*"]})
        yield browser
    finally:
        started = processes.with_descendants(_marked(mark))
        browser.quit()
        has_ended = wait_until(lambda: not any(map(processes.is_alive, started)), 30)
        processes.kill_all(lambda: started, 10)
        assert has_ended, "Chromium's processes outlived it by 30 s"


def _marked(mark):
    """The crash handlers leave the browser's process tree and outlive it, but they keep its environment."""
    return [
        process for process in psutil.process_iter(["environ"]) if (process.info["environ"] or {}).get(_MARK) == mark
    ]


def text_of(browser):
    return browser.execute_script("return document.body.innerText")


def wait_for_text(browser, *texts):
    assert wait_until(lambda: all(text in text_of(browser) for text in texts), 60), text_of(browser)
