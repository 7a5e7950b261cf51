"""Readers and exporters for other tools' file formats."""
