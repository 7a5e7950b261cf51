"""What the safetensors formats of other tools share: packed arrays, and reading them as layers."""
