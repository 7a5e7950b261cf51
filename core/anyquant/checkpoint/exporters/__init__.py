"""What an exporter must do, and the exporter of anyquant's own format."""
