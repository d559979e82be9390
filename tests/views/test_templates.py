"""The templates call Python functions by name, where no linter or type checker looks."""

import re
from pathlib import Path

from tunekit.views import pages


def test_every_function_that_a_template_calls_exists():
    text = "".join(path.read_text() for path in Path(pages.__file__).with_name("templates").glob("*.html"))
    calls = set(re.findall(rf"\b({'|'.join(pages._MODULES)})\.(\w+)\(", text))

    assert {module for module, _ in calls} == set(pages._MODULES)
    assert [(module, name) for module, name in calls if not hasattr(pages._MODULES[module], name)] == []
