"""A prompt with a picture, in the libraries of the llama.cpp that LLAMA_CPP_PREFIX names.

They run in a process of their own, since they abort on a file that they cannot use.
"""

import os
import subprocess
import sys
from ctypes import (
    CDLL,
    POINTER,
    Structure,
    byref,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_size_t,
    c_void_p,
)
from pathlib import Path

import numpy as np

MARKER = "<__media__>"
_ROOM = [("others", c_char_p * 64)]  # This has room for the fields that keep their defaults.


class _ModelParams(Structure):
    _fields_ = _ROOM


class _ContextParams(Structure):
    _fields_ = [(name, c_int) for name in ("n_ctx", "n_batch", "n_ubatch")] + _ROOM


class _TowerParams(Structure):
    _fields_ = (
        ("use_gpu", c_bool),
        ("n_threads", c_int),
        ("markers", c_char_p * 2),
        ("flash_attn_type", c_int),
        ("warmup", c_bool),
        ("image_min_tokens", c_int),
        ("image_max_tokens", c_int),
        *_ROOM,
    )


class _Text(Structure):
    _fields_ = (("text", c_char_p), ("add_special", c_bool), ("parse_special", c_bool))


def see(model, mmproj, pixels, prompt):
    """Return the ``tokens``, with -1 for each of the ``embeddings``, and the last ``logits``."""
    np.save(picture := model.with_suffix(".npy"), pixels)
    command = [sys.executable, __file__, model, mmproj, picture, prompt]
    quiet = os.environ | {"GGML_NO_BACKTRACE": "1"}
    done = subprocess.run(command, env=quiet, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    with np.load(picture.with_suffix(".npz")) as results:
        return dict(results)


def _main(model_path, mmproj, picture, prompt):
    folder = Path(os.environ["LLAMA_CPP_PREFIX"], "lib")
    library = CDLL(str(next(p for p in folder.glob("libmtmd.*") if p.suffix in (".so", ".dylib"))))

    def call(name, kind, *arguments):
        function = getattr(library, name)
        function.restype = kind
        result = function(*arguments)
        if kind is c_void_p:
            assert result, f"{name} failed"
            return c_void_p(result)
        return result

    call("llama_backend_init", None)
    params = call("llama_model_default_params", _ModelParams)
    model = call("llama_model_load_from_file", c_void_p, os.fsencode(model_path), params)
    params = call("llama_context_default_params", _ContextParams)
    params.n_ctx = params.n_batch = params.n_ubatch = 512
    context = call("llama_init_from_model", c_void_p, model, params)
    call("llama_set_n_threads", None, context, 1, 1)
    params = call("mtmd_context_params_default", _TowerParams)
    params.use_gpu, params.n_threads, params.warmup, params.image_min_tokens = False, 1, False, 1
    tower = call("mtmd_init_from_file", c_void_p, os.fsencode(mmproj), model, params)

    pixels = np.load(picture)
    bitmap = call("mtmd_bitmap_init", c_void_p, *pixels.shape[1::-1], pixels.tobytes())
    chunks, text = call("mtmd_input_chunks_init", c_void_p), _Text(prompt.encode(), True, True)
    assert not call("mtmd_tokenize", c_int, tower, chunks, byref(text), byref(bitmap), c_size_t(1))
    tokens, embeddings, position = [], [], c_int(0)
    width = call("llama_model_n_embd_inp", c_int, model)
    for index in range(call("mtmd_input_chunks_size", c_size_t, chunks)):
        chunk = call("mtmd_input_chunks_get", c_void_p, chunks, c_size_t(index))
        count = call("mtmd_input_chunk_get_n_tokens", c_size_t, chunk)
        arguments = tower, context, chunk, position, 0, 512, True, byref(position)
        assert not call("mtmd_helper_eval_chunk_single", c_int, *arguments)
        if call("mtmd_input_chunk_get_type", c_int, chunk):
            values = call("mtmd_get_output_embd", POINTER(c_float), tower)
            embeddings.append(np.ctypeslib.as_array(values, (count, width)).copy())
            tokens += [-1] * count
        else:
            ids = call("mtmd_input_chunk_get_tokens_text", POINTER(c_int), chunk, byref(c_size_t()))
            tokens += ids[:count]
    words = call("llama_vocab_n_tokens", c_int, call("llama_model_get_vocab", c_void_p, model))
    logits = call("llama_get_logits_ith", POINTER(c_float), context, -1)[:words]
    results = {"tokens": tokens, "embeddings": np.concatenate(embeddings), "logits": logits}
    np.savez(Path(picture).with_suffix(".npz"), **results)


if __name__ == "__main__":
    _main(*sys.argv[1:])
