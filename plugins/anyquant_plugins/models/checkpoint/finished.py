"""The note of an output that is in place, while other outputs of its run are still unfinished."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from anyquant.storage.atomic_files import staged
from anyquant_plugins.models.checkpoint.output.manifest import fingerprint
from anyquant_plugins.models.checkpoint.output.workspace import Workspace
from anyquant_plugins.models.checkpoint.report import CheckpointReport, LayerReport

_NOTE = "finished.done"


def note_finished(workspace: Workspace, names: Iterable[str], report: CheckpointReport) -> None:
    """Keep the report in place of the partial results. ``names`` are those of the layout."""
    files = {name: fingerprint(workspace.output.file_named(name)) for name in names}
    with staged(workspace.progress / _NOTE) as new:
        new.write_text(json.dumps([files, asdict(report)]), encoding="utf-8")
    for path in workspace.progress.iterdir():
        if path.name != _NOTE:
            path.unlink()


def finished_report(workspace: Workspace) -> CheckpointReport | None:
    """Return the report of an interrupted run, if the files that it finished are still there."""
    output, note = workspace.output, workspace.progress / _NOTE
    if not note.exists():
        return None
    files, fields = json.loads(note.read_bytes())
    paths = {output.file_named(name): known for name, known in files.items()}
    if not all(path.is_file() and fingerprint(path) == known for path, known in paths.items()):
        output.swap_marker.unlink(missing_ok=True)  # What is there now is the user's.
        output.check()
        return None
    fields["output"] = str(output.path.with_name(Path(fields["output"]).name))
    fields["layers"] = tuple(
        LayerReport(**layer | {"shape": tuple(layer["shape"])}) for layer in fields["layers"]
    )
    fields["notices"] = (*fields["notices"], f"An interrupted run had finished {fields['output']}.")
    return CheckpointReport(**fields | {"problems": (), "outputs": ()})
