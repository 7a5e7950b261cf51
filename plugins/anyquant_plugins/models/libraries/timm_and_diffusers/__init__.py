"""Models of timm and diffusers, which ``aq.load_model`` fills once their library has built them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel
from anyquant_plugins.models.checkpoint.sources.runtime import Runtime, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries import require
from anyquant_plugins.models.policy.conventions import Conventions
from anyquant_plugins.models.policy.layers import Role, convolution_role


def _building_code(config: Mapping[str, Any] | None, folder: str) -> str | None:
    """Return the lines that build the model with random weights, if it is one of these."""
    match config:
        case {"model_type": _}:
            return None
        case {"_class_name": str(name), "_diffusers_version": _} if name.isidentifier():
            build = f"{name}.from_config({name}.load_config({folder!r}))"
            return f"from diffusers import {name}\nmodel = {build}"
        case {"architecture": str(), "pretrained_cfg": _}:
            return f"import timm\nmodel = timm.create_model({'local-dir:' + folder!r})"
    return None


def _library(checkpoint: Checkpoint) -> str:
    """Return the name of the model's library. Raise if it is not installed."""
    library = "diffusers" if "_diffusers_version" in (checkpoint.config or {}) else "timm"
    require("torch", library, remedy="install it")
    return library


def load(checkpoint: Checkpoint, device: Any) -> LanguageModel | None:
    """Return the checkpoint as a model on ``device``, or None if it is of another library."""
    if (build := _building_code(checkpoint.config, str(checkpoint.source.path))) is None:
        return None
    library = _library(checkpoint)
    from anyquant_plugins.models.libraries.timm_and_diffusers.streamed import MODELS

    return MODELS[library](checkpoint, build, device)


class _Conventions(Conventions):
    def tensor_roles(
        self, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any] | None
    ) -> dict[str, Role]:
        if _building_code(config, "") is None:
            return {}
        roles = {
            name: convolution_role(info.shape)
            for name, info in tensors.items()
            if name.endswith(".weight") and len(info.shape) > 2
        }
        match config:
            case {"pretrained_cfg": {"classifier": str(head)}} if f"{head}.weight" in tensors:
                roles[f"{head}.weight"] = Role.HEAD
        return roles

    def is_fragile(self, config: Mapping[str, Any]) -> bool:
        """A denoiser's errors add up over its steps, and a VAE's show in the pixels."""
        return "_diffusers_version" in config

    def default_format(self, config: Mapping[str, Any]) -> str | None:
        return _building_code(config, "") and "anyquant"


class _Runtime(Runtime):
    def loading_code(self, source: Checkpoint, format: str, folder: str) -> str | None:
        if format != "anyquant" or not (build := _building_code(source.config, folder)):
            return None
        return f"import anyquant as aq\n{build}\nmodel = aq.load_model(model, {folder!r}).eval()"

    def verifier(self, source: Checkpoint, format: str) -> Verifier | None:
        if self.loading_code(source, format, "") is None:
            return None
        library = _library(source)
        from anyquant_plugins.models.libraries.timm_and_diffusers.verifier import LibraryVerifier

        build = _building_code(source.config, str(source.source.path))
        return LibraryVerifier(source, library, build, partial(self.loading_code, source, format))


CONVENTIONS, RUNTIME = _Conventions(), _Runtime()
