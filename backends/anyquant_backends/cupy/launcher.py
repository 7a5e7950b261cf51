"""Runs the CUDA kernels on CuPy's memory pool and current stream."""

from collections.abc import Sequence

from anyquant.extend import Array, Shape
from anyquant_backends.cupy.backend import BACKEND
from anyquant_backends.cupy.library import cupy
from anyquant_backends.kernels.cuda.checked import CheckedKernels
from anyquant_backends.kernels.cuda.launcher import Argument, Launcher, launch_on, on_device
from anyquant_backends.kernels.cuda.variants import Variant


class CupyLauncher(Launcher):
    def serves(self, x: Array) -> bool:
        return not cupy.cuda.runtime.is_hip

    def device(self, x: Array) -> str:
        return f"cuda:{x.data.device_id}"

    def is_capturing(self, x: Array) -> bool:
        with on_device(x.device.id):
            return bool(cupy.cuda.get_current_stream().is_capturing())

    def allocate(self, shape: Shape, dtype: str, like: Array, fill: int | None = None) -> Array:
        with on_device(like.device.id):
            array = cupy.empty(shape, BACKEND.dtype(dtype))
            if fill is not None:
                array.data.memset_async(fill, array.nbytes)
            return array

    def contiguous(self, x: Array) -> Array:
        return x if x.flags.c_contiguous else self.copy(x)

    def copy(self, x: Array) -> Array:
        # The values are copied as integers, because CuPy's kernels flush subnormal floats.
        with on_device(x.device.id):
            return x.view(f"u{x.itemsize}").copy(order="C").view(x.dtype)

    def pointer(self, x: Array) -> int:
        return int(x.data.ptr)

    def launch(
        self, variant: Variant, thread_blocks: int, arguments: Sequence[Argument], like: Array
    ) -> None:
        device = like.data.device_id
        stream = cupy.cuda.get_current_stream(device).ptr
        launch_on(device, stream, variant, thread_blocks, arguments)


KERNELS = CheckedKernels(CupyLauncher())
