"""From any model to a student that answers in a single pass."""
