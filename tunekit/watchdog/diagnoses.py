"""Failures that can be recognised by their text. To add one, add a row."""

import re
from dataclasses import dataclass

from tunekit.spec.events import Action, Cause, StorageFault

CURABLE: tuple[Cause, ...] = ("hung", "stale", "crashed")


@dataclass(frozen=True)
class Diagnosis:
    applies_to: tuple[Cause, ...]
    pattern: str
    """Searched in the exception's text, or for other causes in the message, the stacks and the log's tail."""
    fix: str
    cause: Cause | None = None
    action: Action | None = None
    ends_search: StorageFault | None = None


# The first match wins.
DIAGNOSES = [
    Diagnosis(
        ("exception",),
        r"GuardError: .* its batch holds NaN or infinity",
        "The data is the likely source. Load the saved batch, find the rows, and drop or fill them in the Dataset.",
        cause="diverged",
    ),
    Diagnosis(
        ("exception",),
        r"GuardError: .* the loss is -?(nan|inf)",
        "A lower learning rate, a warm-up or gradient clipping often helps. Otherwise run the saved batch through "
        "the saved weights, and look for log(0), a division by zero, or a row in which everything is masked.",
        cause="diverged",
    ),
    Diagnosis(
        ("exception",),
        r"GuardError: .* the gradient of .* is not finite|Function '.*' returned nan values",
        "Look for an operation that has no finite slope at its input: sqrt, log, pow or a division at 0, acos at 1, "
        "a softmax over a fully masked row, or the unused side of torch.where. Add an epsilon or clamp that input. "
        "Clipping cannot repair a NaN.",
        cause="diverged",
    ),
    Diagnosis(
        ("exception",),
        r"GuardError: .* modified by an inplace operation",
        "A later line overwrites an input or the result of that operation. Write x = x + y for x += y, "
        "drop inplace=True, or clone() the tensor before changing it.",
    ),
    Diagnosis(
        ("exception",),
        r"modified by an inplace operation",
        "Something overwrites a tensor between the forward and the backward pass, such as x += y or inplace=True. "
        "To get the forward line, take a guard from trial.guard(model, optimizer), and replace loss.backward() with "
        "guard.backward(loss_of, batch).",
    ),
    Diagnosis(
        ("exception",),
        r"GuardError: the epoch \w+ on nothing: .* were skipped",
        "Make the Dataset and its collate_fn give these keys, or correct required_keys.",
    ),
    Diagnosis(
        ("exception",),
        r"GuardError: the epoch \w+ on nothing",
        "Look for an empty split, drop_last with a batch larger than the data, an iterator that an earlier epoch "
        "used up, or a `continue` that every batch takes. If a GradScaler skipped the steps, pass it to trial.guard.",
    ),
    Diagnosis(
        ("exception",),
        r"DataLoader worker.*Bus error|unable to (write to|allocate|open) .*(shared memory|</torch_)",
        "A DataLoader worker ran out of shared memory. Enlarge /dev/shm (in Docker, --shm-size), "
        "or lower num_workers, prefetch_factor or the batch size.",
        cause="oom",
    ),
    Diagnosis(
        ("exception",),
        r"DataLoader worker .* is killed by signal: Killed",
        "The kernel killed a DataLoader worker, which it does for lack of memory. Lower num_workers, and keep a "
        "Dataset's rows in NumPy arrays or tensors: workers copy every page of a Python list or dict that they read.",
        cause="oom",
    ),
    Diagnosis(
        ("exception",),
        r"OutOfMemoryError|CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED",
        "The GPU is out of memory. Use a smaller batch with gradient accumulation, mixed precision or a smaller "
        "model; with a fractional `gpu`, the trials on one GPU share its memory.",
        cause="oom",
    ),
    Diagnosis(
        ("exception",),
        r"CUDA error: initialization error|Cannot re-initialize CUDA in forked subprocess",
        "A forked process used CUDA, most likely a Dataset that holds CUDA tensors while num_workers > 0. "
        "Keep the Dataset on the CPU and move each batch in the loop, or set num_workers=0.",
    ),
    Diagnosis(
        ("exception",),
        r"No space left on device|Disk quota exceeded",
        "The disk is full. Make room, then run the same command to resume.",
        ends_search="disk_full",
        action="stop_search",
    ),
    Diagnosis(
        ("exception",),
        r"\bStorageOutage\b",
        "Check the store and its credentials on that node, then run the same command to resume.",
        ends_search="storage_failed",
        action="stop_search",
    ),
    Diagnosis(
        ("exception",),
        r"\bMemoryError\b|DefaultCPUAllocator: (can't allocate|not enough) memory",
        "An allocation failed. Use a smaller batch or model, or run fewer trials at a time.",
        cause="oom",
    ),
    Diagnosis(
        ("exception",),
        r"\b(Connection(Reset|Refused|Aborted)?Error|BrokenPipeError|TimeoutError|(Read|Connect)Timeout)\b"
        r"|Stale file handle|Input/output error|Temporary failure in name resolution|Address already in use",
        "This looks transient. If it keeps happening, check the network or storage that the trial uses.",
        action="retry",
    ),
    Diagnosis(
        ("hung",),
        r"stopped by a signal",
        "Something sent it SIGSTOP or SIGTSTP, or a debugger holds it.",
    ),
    Diagnosis(
        ("hung",),
        r"(?s)DataLoader worker \d+, MainThread.{0,600}(tokeniz|encode_batch)",
        "A tokenizer that has already used its thread pool freezes in a forked loader worker. "
        "Leave TOKENIZERS_PARALLELISM at false, as tunekit sets it, or tokenize before loading.",
    ),
    Diagnosis(
        ("hung",),
        r"did not arrive at the collective",
        "Every rank must make the same collective calls. Look for an `if rank == 0` around one, "
        "or for ranks with different numbers of batches.",
    ),
    Diagnosis(
        ("hung",),
        r"in _try_get_data",
        "The trial waits for a DataLoader worker. Look at that worker's line, and try num_workers=0. "
        "If it is in a tokenizer, leave TOKENIZERS_PARALLELISM at false.",
    ),
    Diagnosis(
        ("crashed",),
        r"SIGSEGV|SIGABRT|SIGBUS|SIGILL",
        "Native code crashed. The log's tail has the Python stack at that moment.",
    ),
]


def diagnose(cause: Cause, text: str) -> Diagnosis | None:
    matches = (row for row in DIAGNOSES if cause in row.applies_to and re.search(row.pattern, text))
    return next(matches, None)
