"""Spreading a study's jobs over the GPUs of a machine, or over a Slurm cluster."""
