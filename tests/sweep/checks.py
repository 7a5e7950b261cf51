"""Check that a quantized checkpoint loads whole and computes what its decoded weights compute."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anyquant as aq
from sweep.tiny_architectures import generate, outputs_of

# Rounding to float32 moves an output by about 1e-6 of its largest value, and int4 by about 1e-1.
TOLERANCE = 1e-4


class Reference:
    """The float class, loaded from the decoded checkpoint. Each check raises if it fails."""

    def __init__(self, tiny, output, decoded):
        self.tiny, self.output = tiny, output
        self.source, self.usual_keys = _load(tiny, tiny.folder)
        aq.dequantize_checkpoint(output, decoded)
        self.model = self._load_whole(decoded)
        with _StorageReads() as self.reads:
            self.outputs = outputs_of(self.model, tiny.inputs)

    def check_decoding(self):
        """The decoded weights are near the source's, and those in use change the outputs."""
        source = self.source.state_dict()
        weights = self.model.state_dict()
        changed = {name: w for name, w in weights.items() if not torch.equal(w, source[name])}
        assert changed, "the decoded model has the weights of the source"
        for name, weight in changed.items():
            error = (weight - source[name]).norm() / source[name].norm()
            assert error < 0.3, f"{name} is decoded with a relative error of {error:.2f}"
        if any(
            weight.untyped_storage().data_ptr() in self.reads.seen for weight in changed.values()
        ):
            before = outputs_of(self.source, self.tiny.inputs)
            assert _differences(before, self.outputs), "quantizing did not change the outputs"

    def check_from_pretrained(self):
        model = self._load_whole(self.output)
        self._check_outputs(model)
        # The first call has decompressed every layer, including those that the inputs do not reach.
        loaded = model.state_dict()
        for name, weight in self.model.named_parameters():
            assert name in loaded, f"{name} is absent after the first call"
            assert not _differences({name: loaded[name]}, {name: weight}), f"{name} is wrong"

    def check_generate(self):
        """compressed-tensors decompresses when the root is called, which generate may not do."""
        model, _ = _load(self.tiny, self.output)
        generate(model, self.tiny.inputs, self.tiny.prompt)

    def check_load_pretrained(self):
        self._check_outputs(aq.load_pretrained(self.output))

    def _load_whole(self, folder):
        model, keys = _load(self.tiny, folder)
        odd = {kind: sorted(keys[kind] - self.usual_keys[kind]) for kind in keys}
        assert not any(odd.values()), "; ".join(
            f"{len(names)} {kind}, such as {names[0]}" for kind, names in odd.items() if names
        )
        return model

    def _check_outputs(self, model):
        differences = _differences(outputs_of(model, self.tiny.inputs), self.outputs)
        assert not differences, f"the outputs differ from the reference's: {differences[0]}"


class _StorageReads(TorchDispatchMode):
    """Record the address of every storage that an operator reads."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                self.seen.add(value.untyped_storage().data_ptr())
        return operator(*args, **kwargs or {})


def _load(tiny, folder):
    model, info = tiny.model_class.from_pretrained(folder, output_loading_info=True)
    kinds = ("missing_keys", "unexpected_keys", "mismatched_keys")
    return model, {kind: set(map(str, info[kind])) for kind in kinds}


def _differences(actual, expected):
    """Describe each expected tensor that is absent or differs by more than float rounding."""
    found = []
    for name, wanted in expected.items():
        if name not in actual or actual[name].shape != wanted.shape:
            found.append(f"{name} is absent or has another shape")
            continue
        # Masked logits are infinite or nearly so, and must not set the scale of the others.
        largest = wanted.abs().where(wanted.abs() < 1e30, 0).max().item()
        if not torch.allclose(actual[name], wanted, rtol=TOLERANCE, atol=TOLERANCE * largest):
            distance = (actual[name] - wanted).abs().max()
            found.append(f"{name} is off by {distance:.2g}, and its largest value is {largest:.2g}")
    return found
