"""An exporter gains an ability by having its members, and the others refuse the option."""

import numpy as np
import pytest

import anyquant as aq
import anyquant.extend as ax
from samples import weights


class Plain(ax.Exporter):
    def check(self, scheme, activations, output):
        pass

    def write(self, plan, tensors, path, as_file):
        self.plan = plan
        aq.save(path, dict(tensors))


class Mixing(Plain):
    def __init__(self):
        self.mixtures = {"small": "int4-g32"}


def export(folder, exporter, scheme, **options):
    class Plugin:
        @aq.hookimpl
        def anyquant_exporters(self, register):
            register("own", lambda: exporter)

    aq.save(folder / "w.safetensors", {"fc.weight": weights((8, 64))})
    with ax.use_plugin(Plugin(), "own"):
        paths = folder / "w.safetensors", folder / "out.safetensors"
        aq.quantize_checkpoint(*paths, scheme, format="own", **options)


def test_mixtures_need_no_other_member(tmp_path):
    export(tmp_path, exporter := Mixing(), "SMALL")
    assert exporter.plan.mixture == "small"
    assert aq.load(tmp_path / "out.safetensors")["fc.weight"].scheme.block == (32,)


def test_an_importance_matrix_needs_an_exporter_that_reads_it(tmp_path):
    np.save(tmp_path / "i.npy", np.ones(64))
    with pytest.raises(aq.OptionError, match="an importance matrix is for GGUF"):
        export(tmp_path, Plain(), "int4-g32", imatrix=tmp_path / "i.npy")
