"""Registers a backend for MLX arrays. MLX is imported when the backend is first used."""

import anyquant as aq
from anyquant.extend import Register


@aq.hookimpl
def anyquant_backends(register: Register) -> None:
    register("mlx", "anyquant_mlx.backend:BACKEND", library="mlx")
