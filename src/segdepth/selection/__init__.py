"""Active learning: choosing the frames to label next, and writing them with the model's pre-labels."""
