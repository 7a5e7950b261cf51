"""Observers, which gather statistics over many batches and choose params from them."""
