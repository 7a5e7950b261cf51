"""Helpers that every layer of the core uses: Array API calls, argument checks and text files."""
