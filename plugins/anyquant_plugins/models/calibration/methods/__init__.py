"""Methods that use calibration data, written against the Array API."""
