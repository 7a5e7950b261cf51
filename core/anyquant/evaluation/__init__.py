"""What quantization did to a checkpoint, as numbers and as a page."""
