"""A tiny model for each way in which an operator holds weights."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from onnx_models import normal


@dataclass
class Case:
    """``weights`` gives each weight's shape and its input axis, "chN" or "table".

    ``inputs`` and ``constants`` give arrays, or the shapes of random ones. The result is ``y``.
    """

    nodes: str
    inputs: dict
    weights: dict
    constants: dict = field(default_factory=dict)
    opset: int = 17

    def feed(self, dtype="float32"):
        return _arrays(self.inputs, dtype, seed=1)

    def build(self, path, dtype="float32"):
        nodes = self.nodes.replace("ms.", "com.microsoft.")
        imports = f'"": {self.opset}' + ', "com.microsoft": 1' * (nodes != self.nodes)
        imports += ', "own": 1' * ("own." in nodes)
        model = parser.parse_model(
            f"<ir_version: 9, opset_import: [{imports}]> g () => () {{ {nodes} }}"
        )
        for name, x in self.feed(dtype).items():
            kind = helper.np_dtype_to_tensor_dtype(x.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, kind, x.shape))
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        model.graph.output.append(helper.make_tensor_value_info("y", kind, None))
        shapes = {name: shape for name, (shape, _) in self.weights.items()} | self.constants
        arrays = _arrays(shapes, dtype, seed=2, scale=0.125)
        model.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in arrays.items())
        onnx.save(model, path)
        return path


def _arrays(given, dtype, seed, scale=1):
    return {
        name: normal(*x, dtype=dtype, seed=seed + 10 * at) * scale if isinstance(x, tuple) else x
        for at, (name, x) in enumerate(given.items())
    }


def recurrent(kind, gates, directions=1, opset=14, outputs="y"):
    direction = "bidirectional" if directions == 2 else "forward"
    rows = 48 * gates
    return Case(
        f'{outputs} = {kind}<hidden_size = 48, direction = "{direction}">(x, w, r, b)',
        {"x": (5, 2, 64)},
        {"w": ((directions, rows, 64), 2), "r": ((directions, rows, 48), 2)},
        {"b": (directions, 2 * rows)},
        opset,
    )


def attention(attributes="", width=96, more=""):
    return Case(
        f"y = ms.Attention<num_heads = 2{attributes}>(x, w, b, mask{more})",
        {"x": (2, 5, 64), "mask": np.array([[1, 1, 1, 0, 0], [1] * 5], np.int32)},
        {"w": ((64, width), 0)},
        {"b": (width,)} | ({"extra": (2, 2, 5, 5)} if more else {}),
    )


def experts(activation="silu", normalize=1):
    fused = int(activation == "swiglu")
    return Case(
        f"""y = ms.MoE<k = 2, activation_type = "{activation}", swiglu_fusion = {fused},
            normalize_routing_weights = {normalize}>(x, router, up, b, down)""",
        {"x": (5, 64), "router": (5, 4)},
        {"up": ((4, 128 << fused, 64), 2), "down": ((4, 64, 128), 2)},
        {"b": (4, 128 << fused)},
    )


def product(nodes, shape, axis, x=(3, 64), opset=17, **integers):
    constants = {name: np.array(values) for name, values in integers.items()}
    return Case(nodes, {"x": x}, {"w": (shape, axis)}, constants, opset)


IMAGE, IDS = (2, 6, 5, 5), np.array([[3, 0, 49, 3], [7, 7, 1, 2]], np.int32)
CASES = {
    "MatMul, left": product("y = MatMul(w, x)", (24, 64), 1, (2, 64, 3)),
    "MatMul, batched": product("y = MatMul(x, w)", (2, 64, 24), 1, (2, 3, 64)),
    "MatMul, batch of one": product("y = MatMul(x, w)", (1, 64, 24), 1),
    "MatMul, batched left": product("y = MatMul(w, x)", (2, 3, 24, 64), 3, (64, 5)),
    "Gemm, left": product("y = Gemm(w, x)", (24, 64), 1, (64, 3)),
    "Gemm, left transposed": product("y = Gemm<transA = 1>(w, x)", (64, 24), 0, (64, 3)),
    "Einsum": product('y = Einsum<equation = "bi,oi->bo">(x, w)', (24, 64), 1),
    "Einsum, implicit": product('y = Einsum<equation = "...i, ...io">(x, w)', (3, 64, 24), 1),
    "Einsum, inputs first": product(
        'y = Einsum<equation = "bi,iho->bho">(x, w)', (64, 2, 8), "ch2"
    ),
    "ConvTranspose": product("y = ConvTranspose(x, w)", (6, 4, 3, 3), "ch1", IMAGE),
    "ConvTranspose, grouped": product(
        "y = ConvTranspose<group = 2>(x, w)", (6, 4, 3), "ch1", (2, 6, 5)
    ),
    "ConvTranspose, depthwise": product(
        "y = ConvTranspose<group = 6>(x, w)", (6, 1, 3, 3), "ch0", IMAGE
    ),
    "DeformConv": Case(
        "y = DeformConv(x, w, offset)",
        {"x": IMAGE, "offset": (2, 18, 3, 3)},
        {"w": ((4, 6, 3, 3), "ch0")},
        opset=19,
    ),
    "LSTM": recurrent("LSTM", 4),
    "LSTM, both ways": recurrent("LSTM", 4, 2, opset=11),
    "LSTM, last state": recurrent("LSTM", 4, outputs='"", y'),
    "GRU": recurrent("GRU", 3, 2),
    "RNN": recurrent("RNN", 1),
    "behind Transpose": product(
        "t = Transpose<perm = [0, 2, 1]>(w) y = MatMul(x, t)", (2, 24, 64), 2
    ),
    "behind Transpose, Conv": product(
        "t = Transpose<perm = [3, 2, 0, 1]>(w) y = Conv(x, t)", (3, 3, 6, 4), "ch3", IMAGE
    ),
    "behind Reshape": product("t = Reshape(w, s) y = MatMul(x, t)", (2, 32, 24), 1, s=[64, -1]),
    "behind Reshape to heads": product(
        "s = Constant<value = int64[3] {0, 2, -1}>() t = Reshape(w, s) "
        "u = Transpose<perm = [1, 0, 2]>(t) y = MatMul(x, u)",
        (64, 24),
        0,
    ),
    "behind Flatten": product("t = Flatten(w) y = Gemm<transB = 1>(x, t)", (24, 2, 32), 2),
    "behind Squeeze": product(
        "t = Squeeze<axes = [0]>(w) y = MatMul(x, t)", (1, 64, 24), 1, opset=11
    ),
    "behind Unsqueeze": product(
        "t = Unsqueeze(w, a) y = Conv(x, t)", (4, 6), "ch0", IMAGE, a=[2, -1]
    ),
    "behind Split": product(
        "q, k = Split<axis = 1>(w) a = MatMul(x, q) b = MatMul(x, k) y = Mul(a, b)", (64, 48), 0
    ),
    "behind Slice and Concat": product(
        "a = Slice(w, i, j) b = Slice(w, j, k) t = Concat<axis = 0>(b, a) "
        "y = Gemm<transB = 1>(x, t)",
        (24, 64),
        1,
        i=[0],
        j=[8],
        k=[24],
    ),
    "FusedMatMul": product("y = ms.FusedMatMul<alpha = 0.5>(x, w)", (64, 24), 0),
    "FusedMatMul, transposed": product("y = ms.FusedMatMul<transB = 1>(x, w)", (24, 64), 1),
    "FusedMatMul, batch moved": product(
        "y = ms.FusedMatMul<transBatchB = 1>(x, w)", (64, 2, 24), "ch2", (2, 3, 64)
    ),
    "TransposeMatMul": product("y = ms.TransposeMatMul<transA = 1>(w, x)", (64, 24), 0, (64, 3)),
    "FusedGemm": product('y = ms.FusedGemm<activation = "Relu", transB = 1>(x, w)', (24, 64), 1),
    "FusedConv": product('y = ms.FusedConv<activation = "Relu">(x, w)', (4, 6, 3, 3), "ch0", IMAGE),
    "ConvTransposeWithDynamicPads": product(
        "y = ms.ConvTransposeWithDynamicPads(x, w, p)", (6, 4, 3, 3), "ch1", IMAGE, p=[1] * 4
    ),
    "CausalConvWithState": product(
        "y, state = ms.CausalConvWithState(x, w)", (6, 1, 4), "ch0", (2, 6, 5)
    ),
    "VarlenCausalConvWithState": Case(
        'y, state = ms.VarlenCausalConvWithState(x, w, ends, "", past)',
        {"x": (5, 6), "ends": np.array([0, 2, 5], np.int32), "past": (2, 6, 3)},
        {"w": ((6, 1, 4), "ch0")},
    ),
    "Attention": attention(),
    "Attention, unequal": attention(", qkv_hidden_sizes = [32, 32, 16]", 80),
    "AttnLSTM": Case(
        'y = ms.AttnLSTM<hidden_size = 40>(x, w, r, "", "", "", "", "", q, m, v, memory, "", a)',
        {"x": (5, 2, 48), "memory": (2, 3, 64)},
        {"w": ((1, 160, 64), 2), "r": ((1, 160, 40), 2)}
        | {"q": ((1, 40, 8), 1), "m": ((1, 64, 8), 1), "a": ((1, 104, 16), 1)},
        {"v": (1, 8)},
    ),
    "MoE": experts(),
    "MoE, gated": experts("swiglu"),
    "MoE, not normalized": experts(normalize=0),
    "EmbedLayerNormalization": Case(
        "y, mask = ms.EmbedLayerNormalization(ids, kinds, words, places, segments, gamma, beta)",
        {"ids": IDS, "kinds": IDS % 2},
        {"words": ((50, 64), "table"), "places": ((9, 64), "table")}
        | {"segments": ((2, 64), "table")},
        {"gamma": (64,), "beta": (64,)},
    ),
    "WordConvEmbedding": Case(
        "y = ms.WordConvEmbedding(ids, w, b, letters)",
        {"ids": IDS},
        {"w": ((6, 1, 2, 40), "ch0"), "letters": ((50, 40), "table")},
        {"b": (6,)},
    ),
}
