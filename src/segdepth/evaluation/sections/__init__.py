"""Parts of a report for any named results. Each is a list of blocks, which is empty if the results lack its scores."""
