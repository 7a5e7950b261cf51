"""Check that a quantized checkpoint loads whole and computes what its decoded weights compute."""

import torch

import anyquant as aq
from sweep.tiny_architectures import differences, generate, outputs_of


class Reference:
    """The float class, loaded from the decoded checkpoint. Each check raises if it fails."""

    def __init__(self, tiny, output, decoded):
        self.tiny, self.output = tiny, output
        self.source, self.usual_keys = _load(tiny, tiny.folder)
        aq.dequantize_checkpoint(output, decoded)
        self.model = self._load_whole(decoded)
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
        if not differences(outputs_of(self.source, self.tiny.inputs), self.outputs):
            # That is right only if no quantized weight reaches an output, which NaN would show.
            for name in changed:
                source[name].fill_(torch.nan)
            is_used = differences(outputs_of(self.source, self.tiny.inputs), self.outputs)
            assert not is_used, "quantizing did not change the outputs"

    def check_from_pretrained(self):
        model = self._load_whole(self.output)
        self._check_outputs(model)
        # The first call has decompressed every layer, including those that the inputs do not reach.
        loaded = model.state_dict()
        for name, weight in self.model.named_parameters():
            assert name in loaded, f"{name} is absent after the first call"
            assert loaded[name].shape == weight.shape, f"{name} has another shape"
            if weight.numel():
                assert not differences({name: loaded[name]}, {name: weight}), f"{name} is wrong"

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
        found = differences(outputs_of(model, self.tiny.inputs), self.outputs)
        assert not found, f"the outputs differ from the reference's: {found[0]}"


def _load(tiny, folder):
    model, info = tiny.model_class.from_pretrained(folder, output_loading_info=True)
    kinds = ("missing_keys", "unexpected_keys", "mismatched_keys")
    return model, {kind: set(map(str, info[kind])) for kind in kinds}
