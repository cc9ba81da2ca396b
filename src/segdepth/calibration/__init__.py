"""Calibration: temperature scaling, conformal prediction, selective prediction and out-of-distribution detection."""
