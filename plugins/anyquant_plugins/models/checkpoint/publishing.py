"""Several files of one model, as publishers offer them: their names, and their table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard, cast

from anyquant.errors import OptionError
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant_plugins.models.checkpoint.destination import Destination
from anyquant_plugins.models.checkpoint.exporters.abilities import mixtures_of
from anyquant_plugins.models.checkpoint.plan.format_choice import named_mixture
from anyquant_plugins.models.checkpoint.report import CheckpointReport
from anyquant_plugins.models.policy.budget import Budget
from anyquant_plugins.models.policy.settings import AnyScheme
from anyquant_plugins.models.printable import size


def is_list(scheme: object) -> TypeGuard[Sequence[object]]:
    return isinstance(scheme, Sequence) and not isinstance(scheme, str | bytes)


def destinations_of(
    schemes: AnyScheme | Sequence[str] | None, whole: Destination, budget: Budget
) -> Sequence[tuple[Destination, AnyScheme | None]]:
    """Return each scheme with its destination. A list makes ``m-Q4_K_M.gguf`` of ``m.gguf``."""
    if not is_list(schemes):
        return [(whole, cast(AnyScheme | None, schemes))]
    if not mixtures_of(whole.exporter):
        raise OptionError("a list of schemes is for GGUF; name an output ending in .gguf")
    if budget != Budget():
        raise OptionError("a budget chooses the schemes of one file; give it or a list of schemes")
    if not schemes:
        raise OptionError("the list of schemes is empty")
    named: dict[Path, str] = {}
    for scheme in schemes:
        if not isinstance(scheme, str):
            raise OptionError(f"a list of schemes holds names, not a {type(scheme).__name__}")
        label = _label(named_mixture(scheme, whole.exporter) or get_scheme(scheme))
        if (path := whole.output.file_named(f"-{label}{whole.output.path.suffix}")) in named:
            raise OptionError(f"the list of schemes has {label} twice")
        named[path] = scheme
    return [
        (replace(whole, output=replace(whole.output, path=path)), scheme)
        for path, scheme in named.items()
    ]


def joined(reports: Sequence[CheckpointReport]) -> CheckpointReport:
    """Return the first file's report, with all the reports, their problems and their table."""
    rows = [
        ["File", "Type", "Size", "Bits per weight", "Loss", "Quality"],
        ["---", "---", "---:", "---:", "---:", "---"],
    ]
    rows += (
        [
            Path(own.output).name.replace("|", r"\|"),
            _label(own.scheme),
            size(own.output_bytes),
            f"{own.overall_bits_per_weight:.2f}",
            *(("", "") if own.loss is None else (f"{own.loss:.3g}", str(own.loss_remark))),
        ]
        for own in sorted(reports, key=lambda own: own.output_bytes)
    )
    columns = 6 if any(own.loss is not None for own in reports) else 4
    table = "".join(f"| {' | '.join(row[:columns])} |\n" for row in rows)
    problems = tuple(dict.fromkeys(problem for own in reports for problem in own.problems))
    return replace(reports[0], problems=problems, outputs=tuple(reports), table=table)


def _label(scheme: str | Scheme) -> str:
    """Return the name by which llama.cpp and the Hub know a type."""
    return str(scheme).upper().replace("FP16", "F16")
