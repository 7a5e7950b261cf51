"""Plugins that add formats and preset schemes."""
