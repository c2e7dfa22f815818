"""Turn a tensor, Dataset, DataLoader or iterable into batches with known pool positions."""
