"""Layer-by-layer calibration: its driver, its statistics, its methods and their interface."""
