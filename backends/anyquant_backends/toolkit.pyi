from anyquant_backends.kernels.cpu.compiler import helper as helper, kernel as kernel
from anyquant_backends.kernels.cpu.elements import (
    half_bits as half_bits,
    nearest_level as nearest_level,
)
from anyquant_backends.kernels.cpu.memory import (
    load as load,
    load_ints as load_ints,
    load_word as load_word,
    prefetch as prefetch,
    store as store,
    store_ints as store_ints,
)
from anyquant_backends.kernels.cpu.packing import pack as pack
from anyquant_backends.kernels.cpu.records import record_of as record_of
from anyquant_backends.kernels.cpu.short_blocks import block_reach as block_reach
from anyquant_backends.kernels.cpu.threaded import ThreadedKernels as ThreadedKernels
from anyquant_backends.kernels.cpu.vectors import (
    LANES as LANES,
    Vector as Vector,
    absolute as absolute,
    bits_of as bits_of,
    counting_from as counting_from,
    first_true as first_true,
    float_sum as float_sum,
    floats as floats,
    from_bits as from_bits,
    ints as ints,
    lane as lane,
    largest_lane as largest_lane,
    maximum as maximum,
    minimum as minimum,
    multiply_add as multiply_add,
    select as select,
    shuffler as shuffler,
    smallest_lane as smallest_lane,
    to_float as to_float,
    to_int as to_int,
)
from anyquant_backends.kernels.cpu.views import readable as readable
