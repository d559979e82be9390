"""`tunekit check`."""

import io
import shlex
import signal
import textwrap
from dataclasses import asdict
from pathlib import Path

from ruamel.yaml import YAML

from tunekit.analysis.wording import harmless, shown_path
from tunekit.basics.secrets import masked, masked_source, masked_text, secrets_in
from tunekit.basics.values import plain
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.reader import read_experiment
from tunekit.experiment.schema import as_written
from tunekit.local.check import Check
from tunekit.planning import build
from tunekit.planning.provenance import without_the_webhook
from tunekit.store.folder import SearchFolder
from tunekit.tracking.target import Target

_MARGIN = 21


def run_check(file: Path, assignments: list[str]) -> int:
    """Returns the exit status."""
    experiment = read_experiment(file, assignments)
    check, secrets = Check(experiment), set(secrets_in(build.describe(experiment)))
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        check.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    _say(masked_source(_resolved(experiment), secrets))
    failed = []
    try:
        for remark in check.run():
            text = textwrap.indent(masked_text(remark.text, secrets), " " * _MARGIN).lstrip()
            _say(f"{remark.verdict:<9}{remark.topic}".ljust(_MARGIN) + text)
            if remark.verdict == "failed":
                failed.append(remark.topic)
    except KeyboardInterrupt:
        return 128 + received[0]
    options = "".join(
        f" --set {shlex.quote(without_the_webhook(masked_source(text, secrets), experiment))}" for text in assignments
    )
    ready = f"Ready for: tunekit search {shown_path(file)}{options}"
    _say(f"\nThe check failed: {', '.join(failed)}." if failed else f"\n{ready}")
    return 1 if failed else 0


def _resolved(experiment: Experiment) -> str:
    """As a file with every default spelt out."""
    described = build.describe(experiment)
    if target := Target.of(described, SearchFolder(experiment.folder)):
        described["mlflow"] = asdict(target)
    written = as_written(described | {"output": str(experiment.folder), "space": plain(experiment.space)})
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width, yaml.sort_base_mapping_type_on_output = None, 1000, False  # type: ignore[assignment]
    yaml.dump(masked(written), text)
    return text.getvalue()


def _say(text: str) -> None:
    print(harmless(text), flush=True)
