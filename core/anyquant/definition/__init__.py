"""The arithmetic, on the Array API. Every kernel is a faster way to these bits."""
