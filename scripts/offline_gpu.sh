#!/usr/bin/env bash
# Runs the CUDA tests and the benchmark on a GPU machine that has no network. See docs/backends.md.
set -euo pipefail

usage="usage: $0 gather WHEELS [PIP ARGUMENT...]   on a connected machine
       $0 run WHEELS [COMMAND...]           on the GPU machine"
python=${PYTHON:-python3}
root=$(cd "$(dirname "$0")/.." && pwd)

# A GPU image usually has every other dependency. Name any that yours lacks after the folder.
gather() {
    "$python" -m pip download --no-deps --only-binary=:all: --dest "$wheels" \
        array-api-compat chardet setuptools "$@"
}

# The checkout is installed because plugins are found by their entry points. It goes into a
# temporary folder, so the machine's own packages do not change.
run() {
    site=$(mktemp -d)
    trap 'rm -rf "$site"' EXIT
    export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
    local install=("$python" -m pip install --quiet --no-index --no-deps --target "$site")
    "${install[@]}" "$wheels"/*.whl
    "${install[@]}" --no-build-isolation "$root"
    cd "$root"
    # Without this check, every test would be skipped and the run would pass.
    "$python" -c "import cupy, torch; assert cupy.cuda.is_available() and torch.cuda.is_available()"
    if (($#)); then
        "$@"
    else
        OMP_NUM_THREADS=1 "$python" -m pytest -q -n auto \
            --xp cupy,torch-cuda -m "(shared or cupy) and not no_gpu"
        "$python" benchmarks/gpu.py
    fi
}

if (($# < 2)) || [[ $1 != gather && $1 != run ]]; then
    echo "$usage" >&2
    exit 2
fi
step=$1 wheels=$2
shift 2
"$step" "$@"
