"""Prints, as JSON, the innermost loops of products that are compiled for an Arm processor.

It is a program because the kernels' modules look at the processor when they are imported. Its
arguments are LLVM's name for the processor, and the features that the kernels are told of.
"""

import json
import re
import sys

import llvmlite.binding as llvm

import anyquant as aq
from anyquant_backends.kernels.cpu import numba_internals

TRIPLE = "aarch64-unknown-linux-gnu"


def innermost_loops(module, _name):
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(sys.argv[1], sys.argv[2])
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    loops = []
    for label, text in re.findall(
        r"^(\.LBB\w+):(.*?)(?=^\.L)", machine.emit_assembly(parsed), re.M | re.S
    ):
        if body := re.match(rf"(?s).*{re.escape(label)}$", text, re.M):
            loops.append(re.findall(r"^\t([a-z]\S*)", body[0], re.M))
    return 1, loops


def main():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    numba_internals.has_feature = lambda name: f"+{name}" in sys.argv[2].split(",")
    numba_internals.compile_module = innermost_loops
    from anyquant_backends.kernels.cpu.products import float_kernels, integer_kernels
    from anyquant_backends.kernels.cpu.products.inputs import plan_inputs
    from anyquant_backends.kernels.cpu.products.rows import MatrixLayout

    def layout(name):
        return MatrixLayout.of(aq.get_scheme(name), (64, 1024))

    names = ("int4-g64", "nf4", "mxfp4", "iq4_nl")
    kernels = {name: float_kernels.multiplying(layout(name), 8, 1, False) for name in names}
    if integer_kernels.can_multiply(layout("int8-row"), 1024):
        rule = plan_inputs(aq.get_scheme("int8-row"), None).rule
        kernels["W8A8, few inputs"] = integer_kernels.dots(layout("int8-row"), rule)
        kernels["W8A8"] = integer_kernels.tiles(layout("int8-row"), 2)
        kernels["W4A8"] = integer_kernels.tiles(layout("int4-g64"), 2)
    print(json.dumps({name: kernel.library for name, kernel in kernels.items()}))


if __name__ == "__main__":
    main()
