"""What the commands report, as data for ``--json`` and as text."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from anyquant.dispatch.lookup import unavailable
from anyquant.errors import PluginError, some_of
from anyquant.registry.entries import Entry, registry
from anyquant_plugins.models.checkpoint.report import CheckpointReport, bits_per_value
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.cli.terminal import say, table
from anyquant_plugins.models.evaluation.results import by_reason
from anyquant_plugins.models.printable import size


def _shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def show_report(
    report: CheckpointReport,
    is_plan: bool = False,
    announced: Sequence[str] = (),
    is_brief: bool = False,
) -> None:
    """Leave out the ``announced`` notices and, if ``is_brief``, what ``show_table`` will show."""
    if is_plan and not is_brief:
        rows = [(layer.name, _shape(layer.shape), layer.scheme) for layer in report.layers]
        table([("layer", "shape", "scheme"), *rows])
    method = f" by {report.method}" if report.method else ""
    counts = Counter(layer.scheme for layer in report.layers).most_common()
    layers = ", ".join(f"{n} layer{'s' * (n != 1)} in {scheme}" for scheme, n in counts) + method
    verb = "Would write" if is_plan else "Wrote"
    say(f"{verb} {report.output} ({report.format}): {layers or 'no layers'}")
    if not is_brief:
        _show_figures(report)
    notices = [notice for notice in report.notices if notice not in announced]
    show_remarks({} if is_brief else by_reason([report.skipped]), notices)
    if report.warning:
        say(f"Warning: {report.warning}")
    if report.advice:
        say(report.advice)
    if report.loading_code and not report.problems:
        _show_code("Load it with:", report.loading_code)
        if report.packed_loading_code:
            title = "That decodes the weights to floats. To save memory too, keep them packed:"
            _show_code(title, report.packed_loading_code)
    for problem in report.problems:
        say(f"Problem: {problem}")


def show_table(reports: Sequence[CheckpointReport], markdown: str) -> None:
    show_remarks(by_reason([report.skipped for report in reports]), [])
    for remark in dict.fromkeys(report.loss_remark for report in reports if report.loss is None):
        if remark:
            say(f"Loss: {remark}")
    for line in ["", *markdown.splitlines()]:
        say(line)


def _show_figures(report: CheckpointReport) -> None:
    ratio = max(report.source_bytes, 1) / max(report.output_bytes, 1)
    change = f"{ratio:.2f}x smaller" if ratio >= 1 else f"{1 / ratio:.2f}x larger"
    say(f"Size: {size(report.source_bytes)} -> {size(report.output_bytes)} ({change})")
    say(
        f"Bits per weight: {report.bits_per_weight:.2f} in the quantized layers, "
        f"{report.overall_bits_per_weight:.2f} overall"
    )
    if report.loss is not None:
        say(f"Loss on samples kept aside: {report.loss:.3g}, {report.loss_remark}")
    elif report.loss_remark:
        say(f"Loss: {report.loss_remark}")


def _show_code(title: str, code: str) -> None:
    say(title)
    for line in code.split("\n"):
        say(f"  {line}")


def show_remarks(skipped: dict[str, list[str]], notices: Sequence[str]) -> None:
    if skipped:
        say("Skipped:")
        for reason, names in skipped.items():
            say(f"  {reason}: {some_of(names)}")
    for notice in notices:
        say(f"Note: {notice}")


def contents(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return what ``anyquant inspect`` reports: the checkpoint's totals and each tensor's size."""
    values = sum(info.size for info in checkpoint.tensors.values())
    return {
        "source": checkpoint.source.name,
        "format": checkpoint.format,
        "bytes": checkpoint.nbytes,
        "values": values,
        "bits_per_weight": bits_per_value(checkpoint.nbytes, values),
        "tensors": [
            {
                "name": info.name,
                "shape": list(info.shape),
                "dtype": info.dtype,
                "scheme": info.scheme and str(info.scheme),
                "bytes": info.nbytes,
                "bits_per_weight": bits_per_value(info.nbytes, info.size),
            }
            for info in checkpoint.tensors.values()
        ],
    }


def show_contents(summary: dict[str, Any]) -> None:
    tensors = summary["tensors"]
    rows = [
        (
            tensor["name"],
            _shape(tensor["shape"]),
            tensor["scheme"] or tensor["dtype"],
            f"{tensor['bits_per_weight']:.2f}",
            size(tensor["bytes"]),
        )
        for tensor in tensors
    ]
    table([("tensor", "shape", "stored as", "bits", "size"), *rows], right=[3, 4])
    quantized = sum(tensor["scheme"] is not None for tensor in tensors)
    say(
        f"{summary['source']} ({summary['format']}): {len(tensors)} tensors, "
        f"{quantized} quantized, {size(summary['bytes'])}, "
        f"{summary['bits_per_weight']:.2f} bits per weight"
    )


def inventory() -> dict[str, Any]:
    """Return what ``anyquant list`` reports: the registered entries, and plugins not loaded."""
    listed = {kind: list(map(_item, registry().entries(kind))) for kind in registry().kinds}
    return {**listed, "broken_plugins": registry().broken, "disabled_plugins": registry().disabled}


def _item(entry: Entry) -> dict[str, Any]:
    item: dict[str, Any] = {"name": entry.name, "plugin": entry.plugin, "aliases": entry.aliases}
    try:
        value = entry.value
    except PluginError as error:
        return {**item, "unavailable": unavailable(error)}
    return {**item, "devices": value.devices()} if entry.kind == "backends" else item


def show_inventory(summary: dict[str, Any]) -> None:
    for kind in filter(summary.get, registry().kinds):
        say(f"{kind.replace('_', ' ').capitalize()}:")
        table([(item["name"], item["plugin"], _remark(item)) for item in summary[kind]])
    say("A scheme is a preset above, or FORMAT[-asym][-row|-chN|-gN|-NxM].")
    say("A codec can stand for FORMAT, and a transform can follow, as in int4-g64-h64.")
    for name, reason in summary["broken_plugins"].items():
        say(f"Broken plugin {name}: {reason}")
    for name in summary["disabled_plugins"]:
        say(f"Disabled plugin {name}: named in ANYQUANT_DISABLE_PLUGINS")


def _remark(item: dict[str, Any]) -> str:
    if "unavailable" in item:
        return f"unavailable: {item['unavailable']}"
    if item.get("devices"):
        return f"devices: {', '.join(item['devices'])}"
    return f"also {', '.join(item['aliases'])}" if item["aliases"] else ""
