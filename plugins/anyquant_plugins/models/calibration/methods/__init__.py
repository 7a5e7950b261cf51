"""Methods that use calibration data, written against the Array API."""

from anyquant import hookimpl
from anyquant.registry.hookspecs import Register


@hookimpl
def anyquant_layer_methods(register: Register) -> None:
    register("gptq", f"{__name__}.gptq:Gptq")
    register("awq", f"{__name__}.equalizing:Awq")
    register("smoothquant", f"{__name__}.equalizing:SmoothQuant")
    register("compensated", f"{__name__}.compensated:Compensated")
