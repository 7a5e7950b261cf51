"""The types of the NumPy arrays that these kernels take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]  # The tensor to quantize, whose float dtype is known only at run time.
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
