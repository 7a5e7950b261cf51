"""NumPy's Array API namespace. It takes a function from array-api-compat only if NumPy's differs.

Importing array-api-compat's namespace loads every subpackage of NumPy, which takes longer than
importing NumPy itself.
"""

from importlib import import_module
from typing import Any

import numpy as np

# These follow the standard from NumPy 2.1 on, as do all its dtypes and element-wise functions.
# Those in the last line are NumPy's own, which array-api-compat would only pass on.
_STANDARD = """
    all any arange argmax argmin asarray astype broadcast_to concat cumulative_sum empty empty_like
    expand_dims flip full full_like max mean min ones ones_like permute_dims repeat roll
    round searchsorted stack sum take tile where zeros zeros_like __array_namespace_info__
    einsum errstate median moveaxis nan_to_num
"""


class _Namespace:
    __name__ = "numpy"

    @staticmethod
    def reshape(x: Any, /, shape: Any, **options: Any) -> Any:
        """NumPy's function takes four times as long as the method that it calls."""
        return np.asanyarray(x).reshape(shape, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__array_"):
            raise AttributeError(name)
        member = vars(np).get(name)
        is_dtype = isinstance(member, type) and issubclass(member, np.generic)
        if not (is_dtype or isinstance(member, np.ufunc) or name in _STANDARD.split()):
            member = getattr(import_module("array_api_compat.numpy"), name)
        setattr(self, name, member)
        return member


NAMESPACE = None if np.__version__.startswith("2.0.") else _Namespace()
