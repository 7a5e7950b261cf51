"""Layer-by-layer calibration: its driver, its statistics, bit budgets, and plugin interfaces."""
