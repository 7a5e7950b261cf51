"""The HTML page that `anyquant compare --html` writes."""
