from anyquant.errors import ConformanceError as ConformanceError
from anyquant.testing.backends import check_backend as check_backend
from anyquant.testing.formats import check_format as check_format
from anyquant.testing.methods import check_method as check_method
from anyquant.testing.observers import check_observer as check_observer
from anyquant.testing.transforms_and_codecs import (
    check_codec as check_codec,
    check_transform as check_transform,
)
from anyquant_plugins.models.calibration.conformance.blocks import (
    check_block_method as check_block_method,
)
from anyquant_plugins.models.calibration.conformance.layers import (
    check_layer_method as check_layer_method,
)
from anyquant_plugins.models.calibration.conformance.rewrites import check_rewrite as check_rewrite
