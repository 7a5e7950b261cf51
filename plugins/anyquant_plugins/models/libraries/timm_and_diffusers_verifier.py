"""Verifies outputs of timm and diffusers, by running the lines that the summary prints."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from anyquant import BackendError
from anyquant_plugins.models.checkpoint.sources.runtime import ModelRun, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.data.sample_inputs import noise

if TYPE_CHECKING:
    from anyquant_plugins.models.libraries.torch_verifier import Batches

_LARGEST_SIDE = 64  # Convolutional denoisers and autoencoders take any size, so save time.


class LibraryVerifier(Verifier):
    """``building_code(folder)`` gives lines that build the model, and name it ``model``."""

    def __init__(
        self,
        source: Checkpoint,
        library: str,
        building_code: Callable[[str], str | None],
        loading_code: Callable[[str], str | None],
    ) -> None:
        super().__init__(source)
        self.name, self._building_code, self._loading_code = library, building_code, loading_code
        self._batches: Batches | None = None
        self._lacking: list[str] = []

    def check_installed(self) -> None:
        if missing := [name for name in ("torch", self.name) if find_spec(name) is None]:
            raise BackendError(f"running this model needs {' and '.join(missing)}; install it")

    def run_source(self) -> ModelRun:
        return self.run_decoded(self.source)

    def run_output(self, output: Checkpoint) -> ModelRun:
        if output.source.path.is_dir():
            return self._run(_executed(self._loading_code(str(output.source.path))))
        from anyquant_plugins.models.checkpoint.saved_model import load_model

        return self._run(load_model(self._built(), output.source.path))

    def run_decoded(self, output: Checkpoint) -> ModelRun:
        from anyquant_plugins.models.libraries.torch_verifier import float_state

        model = self._built()
        missing, unexpected = model.load_state_dict(float_state(output), strict=False)
        if self._batches is None:
            self._lacking = missing
        return replace(self._run(model), missing=missing, unexpected=unexpected)

    def _built(self) -> Any:
        return _executed(self._building_code(str(self.source.source.path)))

    def _run(self, model: Any) -> ModelRun:
        from anyquant_plugins.models.libraries import torch_verifier

        torch_verifier.fill_missing(model.eval(), self._lacking)
        if self._batches is None:
            self._batches, outputs = torch_verifier.first_that_runs(model, _candidates(model))
        else:
            outputs = torch_verifier.outputs_of(model, self._batches)
        if getattr(model, "num_classes", 0) and "output" in outputs:  # It is a timm classifier.
            outputs = {"logits": outputs["output"]}
        return ModelRun(outputs, self._batches.description)


def _executed(code: str | None) -> Any:
    from anyquant_plugins.models.libraries.torch_verifier import make_room

    assert code is not None
    make_room()
    names: dict[str, Any] = {}
    exec(code, names)  # Only a class's name and quoted paths in it come from outside.
    return names["model"]


def _candidates(model: Any) -> Iterator["Batches"]:
    import torch

    from anyquant_plugins.models.libraries.torch_verifier import Batches

    first, *others = inspect.signature(model.forward).parameters
    if hasattr(model, "pretrained_cfg"):
        images = torch.from_numpy(noise(2, *model.pretrained_cfg["input_size"]))
        yield Batches("2 seeded images", [{first: images}])
        return
    config = model.config
    conditions = {"timestep": torch.tensor([10])}
    if isinstance(
        width := config.get("caption_channels") or config.get("cross_attention_dim"), int
    ):
        conditions["encoder_hidden_states"] = torch.from_numpy(noise(1, 8, width))
    if config.get("num_class_embeds") or config.get("num_embeds_ada_norm"):
        conditions["class_labels"] = torch.tensor([1])
    conditions = {name: value for name, value in conditions.items() if name in others}
    size = config.get("sample_size") or _LARGEST_SIDE
    sides = (size, size) if isinstance(size, int) else tuple(size)
    for shape in dict.fromkeys([tuple(min(side, _LARGEST_SIDE) for side in sides), sides]):
        sample = torch.from_numpy(noise(1, config.get("in_channels") or 3, *shape))
        yield Batches("a seeded sample", [{first: sample, **conditions}])
