"""Studies: train, score and time several models and uncertainty methods from one plan."""
