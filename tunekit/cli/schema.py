"""`tunekit schema`."""

import json

from tunekit.spec.schema import json_schema


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"
