"""A diagnosis says what to do about a known failure.

tunekit's own code picks a diagnosis by its name. Only the errors of other libraries are recognised by their text.
"""

import re
from dataclasses import dataclass

from tunekit.model.events import Action, Cause, SearchFault

CURABLE: tuple[Cause, ...] = ("hung", "stale", "crashed")
"""A trial is retried after these causes, since a new process may well not meet them again."""


@dataclass(frozen=True)
class Diagnosis:
    fix: str
    cause: Cause | None = None
    """The real cause, if it is not the one that the failure seems to have."""
    action: Action | None = None
    """What follows, if it is not the usual action for the cause."""
    ends_search: SearchFault | None = None


BAD_BATCH = Diagnosis(
    "The data is the likely source. Load the saved batch, find the rows, and drop or fill them in the Dataset.",
    cause="diverged",
)
BAD_LOSS = Diagnosis(
    "A lower learning rate, a warm-up or gradient clipping often helps. Otherwise run the saved batch through "
    "the saved weights, and look for log(0), a division by zero, or a row in which everything is masked.",
    cause="diverged",
)
BAD_GRADIENT = Diagnosis(
    "Look for an operation that has no finite slope at its input: sqrt, log, pow or a division at 0, acos at 1, "
    "a softmax over a fully masked row, or the unused side of torch.where. Add an epsilon or clamp that input. "
    "Clipping cannot repair a NaN.",
    cause="diverged",
)
OVERWRITTEN_TENSOR = Diagnosis(
    "A later line overwrites an input or the result of that operation. Write x = x + y for x += y, "
    "drop inplace=True, or clone() the tensor before changing it."
)
ALL_BATCHES_SKIPPED = Diagnosis("Make the Dataset and its collate_fn give these keys, or correct required_keys.")
EMPTY_EPOCH = Diagnosis(
    "Look for an empty split, drop_last with a batch larger than the data, an iterator that an earlier epoch "
    "used up, or a `continue` that every batch takes. If a GradScaler skipped the steps, pass it to trial.guard."
)
STORAGE_FAILED = Diagnosis(
    "Check the store and its credentials on that node, then resume the search.",
    action="stop_search",
    ends_search="storage_failed",
)
NO_CHECKPOINT_FOR_PBT = Diagnosis(
    "PBT goes on from its leaders' checkpoints. Loop over trial.epochs(model=..., optimizer=...), add a Trainer's "
    "callback, or give `tune.report` the checkpoint and the score together. Or use another scheduler.",
    action="stop_search",
    ends_search="no_checkpoint",
)
UNREAD_HYPERPARAMETER = Diagnosis("", action="stop_search", ends_search="misread")
DISK_FULL = Diagnosis(
    "The disk is full. Make room, as with `tunekit clean`, then resume the search.",
    action="stop_search",
    ends_search="disk_full",
)
STOPPED = Diagnosis("Something sent it SIGSTOP or SIGTSTP, or a debugger holds it.")
FROZEN_TOKENIZER = Diagnosis(
    "A tokenizer that has already used its thread pool freezes in a forked loader worker. "
    "Leave TOKENIZERS_PARALLELISM at false, as tunekit sets it, or tokenize before loading."
)
ABSENT_RANK = Diagnosis(
    "Every rank must make the same collective calls. Look for an `if rank == 0` around one, "
    "or for ranks with different numbers of batches."
)
WAITING_FOR_LOADER = Diagnosis(
    "The trial waits for a DataLoader worker. Look at that worker's line, and try num_workers=0. "
    "If it is in a tokenizer, leave TOKENIZERS_PARALLELISM at false."
)
OUT_OF_SHARED_MEMORY = Diagnosis(
    "A DataLoader worker ran out of shared memory. Enlarge /dev/shm (in Docker, --shm-size), "
    "or lower num_workers, prefetch_factor or the batch size.",
    cause="oom",
)
GPU_OUT_OF_MEMORY = Diagnosis(
    "The GPU is out of memory. Use a smaller batch with gradient accumulation, mixed precision or a smaller model.",
    cause="oom",
)
NATIVE_CRASH = Diagnosis("Native code crashed. The log's tail has the Python stack at that moment.")
BAD_HARDWARE = Diagnosis(
    "The GPU is at fault, or another user holds it. Look at nvidia-smi and the kernel's log on that machine.",
    cause="hardware",
)

HARDWARE_ERRORS = (
    r"uncorrectable (ECC|NVLink) error|cudaError(ECCUncorrectable|NvlinkUncorrectable|DevicesUnavailable)"
    r"|CUDA_ERROR_(ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE|DEVICE_UNAVAILABLE)|hipErrorECCNotCorrectable"
    r"|fallen off the bus|GPU is lost|GPU requires reset|Unable to determine the device handle for GPU"
    r"|CUDA-capable devices?(\(s\))? (is/are|are|is) busy or unavailable"
)
"""No config causes these. An illegal address or a failed launch is left out, as a bug in a kernel gives those too."""

# Each pattern is searched in an exception's text, and the first match wins.
DIAGNOSES = {
    HARDWARE_ERRORS: BAD_HARDWARE,
    r"Function '.*' returned nan values": BAD_GRADIENT,
    r"'dict' object has no attribute 'suggest_": Diagnosis(
        "For an Optuna objective, leave out `space`, set `score: last`, and name its argument `trial`.",
        action="stop_search",
        ends_search="misread",
    ),
    r"modified by an inplace operation": Diagnosis(
        "Something overwrites a tensor between the forward and the backward pass, such as x += y or inplace=True. "
        "To get the forward line, take a guard from trial.guard(model, optimizer), and replace loss.backward() with "
        "guard.backward(loss_of, batch)."
    ),
    r"DataLoader worker.*Bus error|unable to (write to|allocate|open) .*(shared memory|</torch_)": OUT_OF_SHARED_MEMORY,
    r"DataLoader worker .* is killed by signal: Killed": Diagnosis(
        "The kernel killed a DataLoader worker, which it does for lack of memory. Lower num_workers, and keep a "
        "Dataset's rows in NumPy arrays or tensors: workers copy every page of a Python list or dict that they read.",
        cause="oom",
    ),
    r"OutOfMemoryError|CUDA (error: )?out of memory|_STATUS_ALLOC_FAILED": GPU_OUT_OF_MEMORY,
    r"RESOURCE_EXHAUSTED: Out of memory|OOM when allocating": GPU_OUT_OF_MEMORY,  # These are JAX's and TensorFlow's.
    r"CUDA error: initialization error|Cannot re-initialize CUDA in forked subprocess": Diagnosis(
        "A forked process used CUDA, most likely a Dataset that holds CUDA tensors while num_workers > 0. "
        "Keep the Dataset on the CPU and move each batch in the loop, or set num_workers=0."
    ),
    r"No space left on device|Disk quota exceeded": DISK_FULL,
    r"\bMemoryError\b|DefaultCPUAllocator: (can't allocate|not enough) memory": Diagnosis(
        "An allocation failed. Use a smaller batch or model, or run fewer trials at a time.", cause="oom"
    ),
    (
        r"\b(Connection(Reset|Refused|Aborted)?Error|BrokenPipeError|TimeoutError|(Read|Connect)Timeout)\b"
        r"|Stale file handle|Input/output error|Temporary failure in name resolution|Address already in use"
    ): Diagnosis(
        "This looks transient. If it keeps happening, check the network or storage that the trial uses.", action="retry"
    ),
}


def diagnose(cause: Cause, text: str) -> Diagnosis | None:
    """Return the first diagnosis whose pattern is in an exception's text. A fault of any other cause has none."""
    if cause != "exception":
        return None
    for pattern, diagnosis in DIAGNOSES.items():
        if re.search(pattern, text):
            return diagnosis
    return None


def is_from_the_environment(message: str) -> bool:
    """Tell whether an error is of a kind that a config rarely causes, such as a missing file.

    Other configs would meet it too, so fewer such failures in a row are enough to abort the search.
    """
    return bool(re.search(r"\b(FileNotFound|Permission|OS|ModuleNotFound|Connection\w*)Error\b|No such file", message))
