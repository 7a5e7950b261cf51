"""Running ``anyquant verify``, and damaging files with each format's own library."""

import json

from typer.testing import CliRunner

from anyquant_plugins.models.cli.commands import app

EXIT_STATUS = {"passed": 0, "failed": 1, "not run": 3, "ruined": 4}
ANY_LOSS = ("--max-loss", "inf")  # A tiny random model says nothing about a scheme's quality.


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def verify(source, output, *flags):
    """Return the JSON report, having checked that the exit status agrees with it."""
    result = command("verify", source, output, "--json", *flags)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.exit_code == EXIT_STATUS[report["status"]]
    return report


def assert_passes(source, output, *flags):
    report = verify(source, output, *flags)
    assert (report["problems"], report["not_run"], report["status"]) == ([], None, "passed")
    assert report["from_source"]
    return report


def assert_faithful(source, output, *flags):
    report = assert_passes(source, output, *ANY_LOSS, *flags)
    assert report["recorded"]
    return report


def assert_fails(source, output, *names):
    """Check that the output is found broken, and that the report names each of these tensors."""
    report = verify(source, output)
    assert report["status"] == "failed"
    for name in names:
        assert any(name in problem for problem in report["problems"]), report["problems"]
    return report


def edit_arrays(folder, change, keeps_record=True):
    """Rewrite a folder's one safetensors file, after ``change(tensors)``."""
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    (path,) = folder.glob("*.safetensors")
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    change(tensors)
    if not keeps_record:
        del metadata["anyquant.record"]
    save_file(tensors, path, metadata)


def _named(tensors, prefix):
    names = [name for name in tensors if name.startswith(prefix)]
    assert names, list(tensors)
    return names


def drop(prefix):
    def change(tensors):
        for name in _named(tensors, prefix):
            del tensors[name]

    return change


def swap(first, second):
    def change(tensors):
        for name in _named(tensors, first):
            other = second + name.removeprefix(first)
            tensors[name], tensors[other] = tensors[other], tensors[name]

    return change


def multiply_scales(layer, factor=2, count=None):
    """Multiply the layer's first ``count`` scales, or all of them. They must be 16-bit or wider."""

    def change(tensors):
        import torch

        (name,) = (name for name in _named(tensors, layer) if "scale" in name)
        scales = tensors[name]
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.bfloat16)
        scales.view(-1)[:count] *= factor

    return change
