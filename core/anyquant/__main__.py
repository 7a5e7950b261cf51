"""Runs the ``anyquant`` command, for ``python -m anyquant``."""

from importlib.metadata import entry_points

entry_points(group="console_scripts")["anyquant"].load()()
