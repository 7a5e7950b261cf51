name: tests
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        environment:
          [lint, package, numpy, strict, torch, cupy, jax, dask, mlx, sweep, oldest, oldest-torch,
           newest-torch]
        python: ["3.11"]
        include:
          - {environment: newest, python: "3.x"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: pip install tox
      - run: tox --skip-missing-interpreters false -e ${{ matrix.environment }}

  slow:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: llama
          create-args: llama.cpp=*=cpu* python=3.11 tox
      - run: LLAMA_CPP_PREFIX="$CONDA_PREFIX" tox -e slow
        shell: bash -el {0}

  systems:
    runs-on: ${{ matrix.system }}
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest, ubuntu-24.04-arm]
        environment: [portable, portable-torch]
        include:
          - {system: ubuntu-24.04-arm, environment: numpy}
    steps:
      # Fixtures are compared byte for byte, so their newlines must stay as they are.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install tox
      - run: tox --skip-missing-interpreters false -e ${{ matrix.environment }}
