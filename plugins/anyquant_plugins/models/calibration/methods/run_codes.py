"""Error feedback inside the blocks of a codec that codes them in short runs, as IQ types do."""

import anyquant as aq
from anyquant.common.arrays import Array, flatten, namespace
from anyquant_plugins.ggml.iq.codec import IqCodec, levels_of
from anyquant_plugins.models.calibration.layer_method import Problem
from anyquant_plugins.models.calibration.methods.block_codes import BlockCodes
from anyquant_plugins.models.calibration.methods.grid import slices


def codes_for(weight: Array, problem: Problem, feedback: Array, residual: Array) -> BlockCodes:
    """Encode a weight whose scheme has a codec, given the factors of the Hessian ``U D U^T``."""
    scheme, codec = problem.scheme, problem.scheme.codec
    if isinstance(codec, IqCodec) and scheme.as_preset("") == codec.scheme():
        return RunCodes(weight, scheme, codec, feedback, residual)
    return BlockCodes(weight, problem, feedback)


class RunCodes(BlockCodes):
    """Chooses each scale, multiplier and run once the errors to its left have been passed on."""

    _codec: IqCodec

    def __init__(
        self, weight: Array, scheme: aq.Scheme, codec: IqCodec, feedback: Array, residual: Array
    ) -> None:
        xp = namespace(weight)
        self._weight, self._scheme, self._codec = weight, scheme, codec
        self._parts = slices(weight.shape[1], codec.size)
        self._errors, self._codes, self._choices = xp.zeros_like(weight), [], list[Array]()
        scales = [self._round_block(part, feedback, residual) for part in self._parts]
        self._params = aq.Params(xp.stack(scales, axis=1))

    def descend(self, hessian: Array) -> None:
        """Encode each run again given all the others, and keep the rows that improve."""
        xp, codec, index = namespace(hessian), self._codec, 0
        for part, scale in zip(self._parts, self._scales(), strict=True):
            local, errors = hessian[part, part], self._errors[:, part] * 1
            pull = self._errors @ hessian[:, part]
            for run in slices(codec.size, codec.run):
                own, values = local[run, run], self._weight[:, part][:, run] - errors[:, run]
                wanted = values + pull[:, run] @ xp.linalg.inv(own)
                choices = self._choices[index * codec.run // codec.group]
                codes, tried = self._run(wanted, xp.linalg.diagonal(own), scale, choices)
                change = values - tried
                better = xp.sum(change * (2 * pull[:, run] + change @ own), axis=1) < 0
                change = change * xp.astype(better, change.dtype)[:, None]
                self._codes[index] = xp.where(better, codes, self._codes[index])
                errors[:, run] += change
                pull[:, run.start :] += change @ local[run, run.start :]
                index += 1
            self._errors[:, part] = errors

    def tensor(self) -> aq.QuantizedTensor:
        xp, shape = namespace(self._weight), self._scheme.code_shape(tuple(self._weight.shape))
        parts = (flatten(xp.stack(own, axis=1)) for own in (self._codes, self._choices))
        codes = xp.reshape(self._codec.packed(*parts), shape)
        return aq.QuantizedTensor.from_codes(codes, self._scheme, self._params)

    def _round_block(self, part: slice, feedback: Array, residual: Array) -> Array:
        """Encode one block of every row, and return its scales."""
        xp, codec, weight = namespace(feedback), self._codec, self._weight[:, part]
        local, errors = feedback[part, part], xp.zeros_like(weight)
        passed = self._errors[:, : part.start] @ feedback[: part.start, part]
        inverse = xp.linalg.inv(local)

        def problem_of(own: slice) -> tuple[Array, Array]:
            """Return what some columns should be, and the weight of each one's error."""
            wanted = weight[:, own] + passed[:, own] @ inverse[own, own]
            return wanted, local[own, own] ** 2 @ residual[part][own]

        scale = codec.scales(problem_of(slice(None))[0])
        for run in slices(codec.size, codec.run):
            if run.start % codec.group == 0:
                wanted, weights = problem_of(slice(run.start, run.start + codec.group))
                weights = xp.broadcast_to(weights, wanted.shape)
                self._choices.append(codec.choices(levels_of(wanted, scale), weights))
            codes, values = self._run(*problem_of(run), scale, self._choices[-1])
            self._codes.append(codes)
            errors[:, run] = weight[:, run] - values
            passed[:, run.start :] += errors[:, run] @ local[run, run.start :]
        self._errors[:, part] = errors
        return scale

    def _run(
        self, wanted: Array, weights: Array, scale: Array, choices: Array
    ) -> tuple[Array, Array]:
        weights = namespace(wanted).broadcast_to(weights, wanted.shape)
        codes = self._codec.codes(levels_of(wanted, scale), weights, choices)
        return codes, self._codec.levels(codes, choices) * scale[:, None]
