"""The module that fake-quantizes in training, and observes or learns its scales."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, distributed, nn

import anyquant as aq
from anyquant.common.arrays import is_on_device
from anyquant.common.waits import without_waits
from anyquant.observers.observing import beside_each
from anyquant_backends.torch.internals import version_of
from anyquant_backends.torch.recording import is_exporting, is_recording
from anyquant_plugins.models.data_parallel import update_jointly
from anyquant_plugins.models.frameworks.adapter import Simulation
from anyquant_plugins.models.frameworks.torch.quantizers import Rounder
from anyquant_plugins.models.frameworks.torch.recomputation import in_backward
from anyquant_plugins.models.frameworks.torch.stateful import Stateful, kept, module_of, new_site


class TrainingRounder(Rounder, Stateful):
    """Fake-quantizes a weight or an input in training. The scale is 0 until data is observed."""

    log_gain: nn.Parameter | None
    _seen: tuple[int, int] | None = None  # The address and version of a scale known to be nonzero.

    def __init__(self, plan: Simulation, device: torch.device, name: str) -> None:
        grid = None if plan.observer is None else ()
        super().__init__(
            plan.scheme, device, tuple(plan.params.scale.shape) if plan.params else grid
        )
        self.options, self.observer, self.name = dict(plan.options), plan.observer, name
        self._describe()
        self._register(f"the {'weight' if plan.params else 'input'} of {name or 'the model'}")
        if plan.params is not None:
            self.hold(plan.params)
        # What is learned is the logarithm of a factor on the scale. The scale then keeps its sign,
        # and one learning rate suits scales of every size.
        gain = None
        if plan.learned:
            assert self.scale is not None
            zeros = torch.zeros_like(self.scale)
            # FSDP2 cannot shard a parameter without dimensions.
            is_distributed = distributed.is_available() and distributed.is_initialized()
            gain = nn.Parameter(torch.atleast_1d(zeros) if is_distributed else zeros)  # type: ignore[no-untyped-call]
        self.register_parameter("log_gain", gain)

    def _describe(self) -> None:
        super()._describe()
        self.header = self.header.float()

    @property
    def observed(self) -> SimpleNamespace:
        """The state of a running observer, in arrays whose shapes never change.

        torch.distributed.checkpoint looks up each key of the state dict as an attribute.
        """
        if self.observer is None or self.log_gain is not None:
            return SimpleNamespace()
        state = self.observer.init(self.header)
        own = self.observer.state_dict()
        state |= {name: torch.as_tensor(own[name]) for name in own if name != "header"}
        state["values_seen"] += self.observer.samples
        return SimpleNamespace(**state)

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.update({f"{prefix}observed.{n}": array for n, array in vars(self.observed).items()})

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        state, key, gain = dict(state), f"{prefix}log_gain", self.log_gain
        if gain is not None and key in state and state[key].ndim == 0:
            state[key] = state[key].reshape([1] * gain.ndim)
        keys = {name: f"{prefix}observed.{name}" for name in vars(self.observed)}
        observed = {name: state.pop(key) for name, key in keys.items() if key in state}
        super()._load_from_state_dict(state, prefix, *rest)
        if self.observer is None or not keys or f"{prefix}scale" not in state:
            return
        if observed:
            self.observer.load_state_dict(observed)
            return
        self.observer.reset()
        if self.scale:  # Release 0.1.0 saved only the scale, whose range is all that is known.
            ends = torch.tensor([-1.0, 1.0]).to(self.scale) * torch.finfo(torch.float32).max
            self.observer.update(self._round(ends, self.scale, _whole(self.zero_point)))

    def params(self) -> aq.Params | None:
        self._check_observed()
        if self.scale is None:
            return None
        return aq.Params(self._gained(self.scale), _whole(self.zero_point))

    def quantize(self, matrix: Tensor) -> aq.QuantizedTensor:
        return aq.quantize(matrix, self.scheme, params=self.params(), **self.options)

    def forward(self, x: Tensor) -> Tensor:
        scale, zero_point = self.scale, self.zero_point
        if scale is None:
            return self._round(x, None, None)
        if not is_recording():
            if self.training:
                scale, zero_point = self.advance(x)
            elif x.numel() == 0 and not self._has_scale():
                return x
            else:
                self._check_observed()
        elif self.training and not is_exporting():
            parts = 1 if zero_point is None else 2
            params = _advance_operator(x.detach(), self._handle, new_site(), [parts, *self.shape])
            scale, zero_point = params[0], None if zero_point is None else params[1]
        elif self.training and self.observer is not None:
            raise aq.CalibrationError(
                "cannot export or trace a model whose observers are running; call model.eval()"
            )
        return self._round(x, self._gained(scale), _whole(zero_point))

    def advance(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Observe a training input, and return the scale and the zero point to round it with."""
        if self.observer is not None and self.log_gain is None:
            return self.decisions.once_per_call(x, lambda: self._observe(x))
        return self._observe(x)  # A learned scale is set once, so a recomputation finds it as is.

    def _observe(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        observer, replicas = self.observer, self.replicas
        if not in_backward() and replicas.find():
            self._copy_first_rank()
        is_running = self.log_gain is None and not (replicas.bypassed or replicas.groups)
        if observer is not None and is_running and observer.samples and is_on_device(x):
            if x.numel():
                self._update_on_device(observer, x)
        elif (
            observer is not None
            and not replicas.bypassed
            and (self.log_gain is None or not self._has_scale())
        ):
            # A learned scale starts only once, so not from a recurrent cell's first state of zeros.
            is_blank = self.log_gain is not None and not x.any()
            try:
                self._update(observer, x.new_empty(0) if is_blank else x)
            except aq.NonFiniteError:
                # A batch that overflowed says nothing about the range. Other ranks still wait.
                self._update(observer, x.new_empty(0))
            if observer.samples:
                self.hold(observer.params())
        assert self.scale is not None
        if replicas.bypassed:
            self._check_observed()
        # Until a finite batch has been seen, a scale of 1 lets the other batches through.
        zero_point = None if self.zero_point is None else self.zero_point.clone()
        return self.scale + (self.scale == 0), zero_point

    def _update_on_device(self, observer: aq.Observer, x: Tensor) -> None:
        """Update in place, and leave it to the device to skip a batch that overflowed."""
        x, earlier = x.detach(), observer._statistics
        with without_waits(x):
            rule, is_finite = replace(observer._rule, nonfinite="saturate"), x.isfinite().all()
            added = rule.added(x, earlier, False)
            for name, before in beside_each(earlier, added).items():
                is_used = is_finite | (observer._nonfinite == "saturate")
                earlier[name] = kept(earlier[name], added[name].where(is_used, before))
            observer.samples += x.numel()
            params = observer.params()
        for name in ("scale", "zero_point"):
            if (held := getattr(self, name)) is not None:
                setattr(self, name, kept(held, getattr(params, name).to(held).reshape(held.shape)))

    def _update(self, observer: aq.Observer, x: Tensor) -> None:
        if self.replicas.groups:
            update_jointly(observer, x, self.replicas.gather)
        else:
            observer.update(x)

    def _copy_first_rank(self) -> None:
        """Start from the first rank's state, as DDP does for the parameters."""
        held = [None if part is None else part.cpu() for part in (self.scale, self.zero_point)]
        observed = {} if self.observer is None else self.observer.state_dict()
        observed = {name: torch.as_tensor(array).cpu() for name, array in observed.items()}
        held, observed = self.replicas.gather((held, observed))[0]
        self.hold(aq.Params(*held))
        if self.observer is not None:
            self.observer.load_state_dict(observed)

    def _gained(self, scale: Tensor) -> Tensor:
        if self.log_gain is None:
            return scale
        return scale * self.log_gain.to(scale.dtype).exp().reshape(scale.shape)

    def _has_scale(self) -> bool:
        """Return whether data has set the scale. A GPU is asked again only if that has changed."""
        scale = self.scale
        if scale is None or not is_on_device(scale) or scale.is_inference():
            return bool(scale)
        if self._seen != (now := (scale.data_ptr(), version_of(scale))):
            self._seen = now if scale else None
        return self._seen is not None

    def _check_observed(self) -> None:
        if self.observer is not None and not self._has_scale():
            raise aq.CalibrationError(
                f"the input of {self.name or 'the model'} has no scale yet; "
                "run a batch through it in training mode first"
            )


def _whole(zero_point: Tensor | None) -> Tensor | None:
    """Round a zero point, which lies between two levels in a moving average of a model."""
    return None if zero_point is None else zero_point.round()


@torch.library.custom_op("anyquant::advance", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _advance_operator(x: Tensor, handle: Tensor, site: int, shape: list[int]) -> Tensor:
    return torch.stack([part for part in module_of(handle).advance(x) if part is not None])


@_advance_operator.register_fake
def _(x: Tensor, handle: Tensor, site: int, shape: list[int]) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)
