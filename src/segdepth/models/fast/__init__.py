"""The arithmetic of the models' definitions, arranged for a CPU or a GPU. Each is tested against its definition."""
