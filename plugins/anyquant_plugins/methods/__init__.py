"""Plugins that add ways to choose scales and codes."""
