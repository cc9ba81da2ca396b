"""Atomic files, output folders, locks, fingerprints and stored formats."""
