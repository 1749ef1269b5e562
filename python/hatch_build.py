"""Takes the package's metadata from the wheel's `pyproject.toml`."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class FromWheel(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        project = tomllib.loads(Path(self.root, "../pyproject.toml").read_text(encoding="utf-8"))["project"]
        metadata.update({field: project[field] for field in metadata["dynamic"] if field in project})
