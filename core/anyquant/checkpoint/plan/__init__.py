"""Deciding from headers alone how each tensor is stored."""
