"""What labelling tools export. Each format's reader gives an `Export`, and `assemble` makes a dataset of any."""
