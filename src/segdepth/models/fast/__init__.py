"""The same arithmetic as the models' definitions, arranged for a CPU. Each path is tested against its definition."""
