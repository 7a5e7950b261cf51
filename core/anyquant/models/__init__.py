"""What the core knows of models: their layers, and the policy for quantizing them."""
