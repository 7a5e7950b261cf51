"""Plugins that read and write file formats."""
