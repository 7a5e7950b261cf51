"""What anyquant knows about each model library: its names, its folders and how it runs a model."""
