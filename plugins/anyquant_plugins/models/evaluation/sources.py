"""Opens an output for comparing it with its source."""

from dataclasses import replace

from anyquant.registry.entries import registry
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, open_checkpoint, roles_of


def open_output(name: str, source: Checkpoint) -> Checkpoint:
    """Open the output, under the source's tensor names if its format has others."""
    output = open_checkpoint(name)
    if (entry := registry().find("exporters", output.format)) is None:
        return output
    described = replace(source, roles=roles_of(source))
    restored: Checkpoint | None = entry.value.as_source(output, described)
    return restored or output
