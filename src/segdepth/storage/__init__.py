"""Atomic files, run folders, fingerprints and stored formats."""
