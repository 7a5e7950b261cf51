"""Plugins that fetch, read and write files."""
