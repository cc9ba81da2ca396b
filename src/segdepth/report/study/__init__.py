"""The report of a study, from whatever its jobs have finished."""
