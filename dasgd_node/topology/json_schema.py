"""The topology's JSON Schema, for editors."""

import json
from typing import Any

from dasgd_node.topology.schema import Topology


def json_schema() -> dict[str, Any]:
    """The schema, widened to the bare words that stand for `{name: ...}` and `{id: ...}`."""
    schema = Topology.model_json_schema()
    for title, section in schema["$defs"].items():
        if word := section["properties"].get("name") or section["properties"].get("id"):
            schema["$defs"][title] = {"anyOf": [section, word]}
    return schema


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
