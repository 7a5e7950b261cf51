"""The hooks, and what plugins have registered through them."""
