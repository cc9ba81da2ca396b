"""Knowledge distillation: from any model to a student that predicts in a single pass."""
