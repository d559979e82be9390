"""GPUs, with stand-ins for the driver and for NVML."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tunekit.attempts.launcher import Launcher
from tunekit.basics.errors import InputError, TunekitError
from tunekit.experiment.validation import build_experiment
from tunekit.protocol.attempt import Code, Job
from tunekit.system import gpus, machine
from tunekit.training.pytorch.devices import device_of

# CUDA's device 0 has the UUID 07000000-..., whichever card that is.
DRIVER = """
static int is_initialized;
int cuInit(unsigned flags) { is_initialized = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return is_initialized ? 0 : 3; }
int cuDeviceGetUuid(char *uuid, int device) { uuid[0] = 7; return 0; }
"""
CARD_1 = "GPU-07000000-0000-0000-0000-000000000000"
ME, NEIGHBOUR, OF_ANOTHER_NAMESPACE = os.getpid(), os.getppid(), 2**30
BASE = {"name": "x", "trainable": "train.py:train", "metric": "loss", "mode": "min", "epochs": 1, "trials": 1}


@pytest.fixture
def driver(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True, timeout=60)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))


@pytest.fixture
def two_cards(monkeypatch):
    nvml = SimpleNamespace(
        NVMLError=KeyError,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetHandleByUUID={CARD_1: 1}.__getitem__,
        nvmlDeviceGetUtilizationRates=lambda card: SimpleNamespace(gpu=[10, 90][card]),
        nvmlMemory_v2=2,
        nvmlDeviceGetMemoryInfo=lambda *_: SimpleNamespace(used=0, total=2**33),
        nvmlDeviceGetComputeRunningProcesses=lambda card: [],
        nvmlDeviceGetGraphicsRunningProcesses=lambda card: [],
    )
    monkeypatch.setattr(gpus, "_nvml", lambda: nvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return nvml


@pytest.mark.usefixtures("driver")
def test_the_fork_server_starts_again_without_a_library_that_initialises_cuda(bench, tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    (tmp_path / "harmless.py").write_text("import ctypes; ctypes.CDLL('libcuda.so.1')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def train(config, trial):
        trial.report(loss=gpus.is_cuda_initialized(), **{name: name in sys.modules for name in ("eager", "harmless")})

    bench.launcher = Launcher(["eager", "harmless"], threads=1)
    try:
        assert bench.run(train, epochs=1).history[1].metrics == {"loss": 0, "eager": 0, "harmless": 1}
    finally:
        bench.launcher.close()


@pytest.mark.usefixtures("driver", "two_cards")
def test_nvml_is_asked_about_the_card_that_cuda_means(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    assert gpus.use_by([]).utilization == 0.9


def test_each_rank_has_its_device_set_before_its_code_runs(bench, monkeypatch):
    fake = (
        "import types\ndevice = lambda *place: place\nchosen = []\nset_num_threads = manual_seed = save = lambda _: 0\n"
    )
    fake += "cuda = types.SimpleNamespace(is_available=lambda: True, set_device=chosen.append)\n"
    (bench.folder.path / "torch.py").write_text(fake)
    (bench.folder.path / "train.py").write_text(
        "import torch\ndef train(config, trial):\n    assert torch.chosen == [('cuda', trial.rank)]\n    return 1"
    )
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")

    trial = bench.run("train.py:train", ranks=2, gpu=1, epochs=1)

    assert (trial.status, trial.incidents) == ("completed", [])


def test_ranks_on_mig_slices_are_refused_and_apple_silicon_gets_its_own_device(monkeypatch, tmp_path):
    job = Job(Code(tmp_path), gpu=True, ranks=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    with pytest.raises(TunekitError, match="MIG"):
        device_of(job, 1)

    monkeypatch.setattr(gpus, "is_apple_silicon", lambda: True)
    assert device_of(job, 0).type == "mps"


@pytest.mark.parametrize(("backend", "is_refused"), [("nccl", True), ("gloo", False)])
def test_two_nccl_ranks_on_one_gpu_are_refused(tmp_path, backend, is_refused):
    (tmp_path / "train.py").write_text(f"def train(config): init_process_group('{backend}')")
    try:
        build_experiment(BASE | {"ranks": 2, "resources": {"gpu": 0.5}}, tmp_path)
    except InputError as error:
        assert (is_refused, "NCCL" in str(error)) == (True, True)  # noqa: PT017
    else:
        assert not is_refused


@pytest.mark.parametrize(
    ("listed", "used", "use"),
    [
        ({ME: 0}, 2**30, (0.9, 2**29)),
        ({ME: 0, NEIGHBOUR: 90}, 2**30, (0.0, 2**29)),
        ({ME: 30, NEIGHBOUR: 60}, 2**30, (0.3, 2**29)),
        ({NEIGHBOUR: 90}, 2**30, (0.0, 0)),
        ({OF_ANOTHER_NAMESPACE: 90}, 2**30, (0.9, 2**30)),
        ({}, 2**30, (0.9, 2**30)),
        ({}, 0, (0.9, 0)),
    ],
)
def test_a_neighbours_use_counts_only_where_nvml_cannot_tell_it_apart(two_cards, monkeypatch, listed, used, use):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", CARD_1)
    found = [SimpleNamespace(pid=pid, smUtil=busy, usedGpuMemory=2**29) for pid, busy in listed.items()]
    two_cards.nvmlDeviceGetComputeRunningProcesses = two_cards.nvmlDeviceGetProcessUtilization = lambda *_: found
    two_cards.nvmlDeviceGetMemoryInfo = lambda *_: SimpleNamespace(used=used, total=2**33)

    assert gpus.use_by([ME]) == gpus.GpuUse(*use, 2**33)


@pytest.mark.parametrize(("share", "trials"), [(0.6, 2), (0.3, 6), (0.5, 4), (2, 1)])
def test_a_fraction_does_not_span_gpus(share, trials):
    assert machine.fits({"CPU": 1, "GPU": share}, {"CPU": 64, "GPU": 2}) == trials


@pytest.mark.usefixtures("two_cards")
@pytest.mark.parametrize(
    ("text", "count"), [("MIG-a,MIG-b,MIG-c", 3), ("NoDevFiles", 0), ("none", 0), ("-1,0", 0), ("1,-1,0", 1)]
)
def test_gpus_are_counted_as_cuda_reads_the_variable(monkeypatch, text, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", text)

    assert gpus.count() == len(gpus.device_names()) == count


def test_the_memory_of_a_mig_slice_is_read_without_its_utilization(two_cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a")
    two_cards.nvmlDeviceGetHandleByUUID = str
    two_cards.nvmlDeviceGetUtilizationRates = {}.__getitem__
    two_cards.nvmlDeviceGetComputeRunningProcesses = lambda card: [SimpleNamespace(pid=ME, usedGpuMemory=2**29)]

    assert gpus.use_by([ME]) == gpus.GpuUse(None, 2**29, 2**33)


@pytest.mark.parametrize(("pid", "memory"), [(ME, None), (OF_ANOTHER_NAMESPACE + 1, 2**30)], ids=["WSL", "container"])
def test_memory_that_nvml_cannot_assign_is_shared_out_equally(two_cards, monkeypatch, pid, memory):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", CARD_1)
    found = [SimpleNamespace(pid=each, smUtil=0, usedGpuMemory=memory) for each in (pid, OF_ANOTHER_NAMESPACE)]
    two_cards.nvmlDeviceGetComputeRunningProcesses = two_cards.nvmlDeviceGetProcessUtilization = lambda *_: found
    two_cards.nvmlDeviceGetMemoryInfo = lambda *_: SimpleNamespace(used=2**31, total=2**33)

    assert gpus.use_by([ME]).memory == 2**30
