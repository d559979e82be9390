"""Plots in a real JupyterLab whose server lacks Plotly's extension."""

import json
import socket
import subprocess
import sys
import time

import nbformat
import psutil
import pytest

from support.browser import chromium, wait_for_text
from tunekit.system import processes
from tunekit.system.clock import wait_until

pytestmark = [pytest.mark.ray, pytest.mark.timeout(400)]

PLOTS = ("curves", "progress", "parallel", "slices", "importances", "timeline")
SHOWN = "return [...document.querySelectorAll('.jp-OutputArea img')].filter(image => image.naturalWidth > 500).length"
# Plotly's extension shows a picture pixel for pixel, and crops what is wider than the output.
FIT = """return [...document.querySelectorAll('.jp-OutputArea img')]
    .every(image => image.naturalWidth <= image.closest('.jp-OutputArea-output').clientWidth)"""


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_every_plot_shows_and_survives_a_reload(project, warm_server):
    project.write("def train(config): return config['x']", trials=10, epochs=1, mlflow=False).search()
    cells = ["import tunekit; plot = tunekit.load('runs/exp').plot", *(f"plot.{name}()" for name in PLOTS)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel)
    nbformat.write(notebook, path := project.root / "plots.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    offline = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    offline += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=t"]
    options += ["--expose-app-in-browser", f"--LabApp.labextensions_path={project.root}"]
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options, *offline], cwd=project.root)
    try:
        assert wait_until(lambda: answers(port), 90)
        with chromium() as browser:
            browser.set_window_size(1280, 3600)
            browser.get(f"http://127.0.0.1:{port}/lab/tree/plots.ipynb?token=t")
            wait_for_text(browser, "plot.timeline()", "Idle")
            browser.execute_script("jupyterapp.commands.execute('notebook:run-all-cells')")
            assert wait_until(lambda: browser.execute_script(SHOWN) == len(PLOTS) or time.sleep(0.5), 120)
            assert browser.execute_script(FIT)
            browser.execute_script("jupyterapp.commands.execute('docmanager:save')")
            assert wait_until(lambda: path.read_text().count("image/png") >= len(PLOTS), 30)
            browser.refresh()
            assert wait_until(lambda: browser.execute_script(SHOWN) == len(PLOTS) or time.sleep(0.5), 90)
    finally:
        root = psutil.Process(server.pid)
        processes.kill_all(lambda: processes.with_descendants([root]), 10)
        server.wait(10)

    outputs = [cell["outputs"][0]["data"] for cell in json.loads(path.read_text())["cells"][1 : 1 + len(PLOTS)]]
    assert all("application/vnd.plotly.v1+json" in output for output in outputs)
    assert path.stat().st_size < 1_000_000
