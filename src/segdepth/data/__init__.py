"""Reading and checking datasets and images, and simulating distribution shifts."""
