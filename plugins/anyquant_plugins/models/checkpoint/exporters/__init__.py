"""The exporter interfaces, the layout of a model folder, and anyquant's own exporters."""
