"""Error feedback for a codec, which rounds a block of columns at a time (Tseng et al., 2024)."""

import anyquant as aq
from anyquant.common.arrays import Array, namespace
from anyquant.definition.tiling import tiling_of
from anyquant.dispatch.codecs import decode_blocks, encode_blocks
from anyquant.methods.blocks import Blocks
from anyquant.methods.moments import fit_codec
from anyquant_plugins.models.calibration.layer_method import Problem
from anyquant_plugins.models.calibration.methods.grid import slices, transposed
from anyquant_plugins.models.calibration.methods.refinement import Errors, refits, refitted


class BlockCodes:
    """The codes of a weight whose blocks are encoded from left to right.

    ``feedback`` is the unit upper triangular factor U of the Hessian ``U D U^T``.
    """

    def __init__(self, weight: Array, problem: Problem, feedback: Array) -> None:
        xp, scheme, codec = namespace(weight), problem.scheme, problem.scheme.codec
        assert codec is not None
        params = fit_codec(Blocks(weight, scheme, scale_params=problem.options.get("scale_params")))
        self._weight, self._scheme, self._params, self._codec = weight, scheme, params, codec
        self._parts = slices(weight.shape[1], codec.size)
        self._errors, self._codes = xp.zeros_like(weight), []
        for part, scale in zip(self._parts, self._scales(), strict=True):
            # No error is passed on inside a block, so its own part of U is divided out.
            passed = feedback[: part.start, part] @ xp.linalg.inv(feedback[part, part])
            wanted = weight[:, part] + self._errors[:, : part.start] @ passed
            codes, values = self._rounded(wanted, scale)
            self._codes.append(codes)
            self._errors[:, part] = weight[:, part] - values

    def descend(self, hessian: Array) -> None:
        """Encode each block again given all the others, and keep the rows that improve."""
        xp = namespace(hessian)
        for index, (part, scale) in enumerate(zip(self._parts, self._scales(), strict=True)):
            own, values = hessian[part, part], self._weight[:, part] - self._errors[:, part]
            wanted = values + self._errors @ hessian[:, part] @ xp.linalg.inv(own)
            codes, tried = self._rounded(wanted, scale)
            old, new = (xp.sum((wanted - x) @ own * (wanted - x), axis=1) for x in (values, tried))
            better = (new < old)[:, None]
            self._codes[index] = xp.where(better, codes, self._codes[index])
            self._errors[:, part] = self._weight[:, part] - xp.where(better, tried, values)

    def refit_scales(self, hessian: Array) -> None:
        if refits(self._scheme):
            values = transposed(self._weight - self._errors)
            errors = Errors(transposed(self._errors), hessian, self._scheme)
            self._params = refitted(
                errors, lambda part: values[part, :], self._params, self._scheme
            )
            self._errors = transposed(errors.values)

    def tensor(self) -> aq.QuantizedTensor:
        codes = namespace(self._weight).concat(self._codes, axis=1)
        return aq.QuantizedTensor.from_codes(codes, self._scheme, self._params)

    def _scales(self) -> list[Array]:
        """Return each block's scale in each row."""
        xp, tiling = namespace(self._weight), tiling_of(self._scheme, tuple(self._weight.shape))
        spread = xp.broadcast_to(tiling.spread(self._params.scale), tiling.view)
        return [xp.reshape(spread, tiling.shape)[:, part.start] * 1 for part in self._parts]

    def _rounded(self, wanted: Array, scale: Array) -> tuple[Array, Array]:
        codes = encode_blocks(wanted, self._codec, scale)
        return codes, decode_blocks(codes, self._codec, scale)
