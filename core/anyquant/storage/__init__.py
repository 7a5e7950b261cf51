"""Files: safetensors in and out, and anyquant's layout within them."""
