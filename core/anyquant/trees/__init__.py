"""Quantizing nested containers of arrays, and the recipes that give each leaf its scheme."""
