"""Statistics gathered over many batches, and the params that they give."""
