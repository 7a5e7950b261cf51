"""What anyquant knows about each model library: its names, its folders and how it runs a model."""

from importlib.util import find_spec

from anyquant import BackendError


def require(*modules: str, remedy: str = "install anyquant's llm extra") -> None:
    """Raise unless the libraries that run a model are installed. This imports none of them."""
    if missing := [name.replace("_", "-") for name in modules if find_spec(name) is None]:
        raise BackendError(f"running this model needs {' and '.join(missing)}; {remedy}")
