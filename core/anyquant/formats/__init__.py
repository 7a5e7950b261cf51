"""Number formats: how one value becomes a code of a few bits, and back."""
