"""Reads and writes the GPTQ and AWQ formats, which differ only in how they pack their codes."""
