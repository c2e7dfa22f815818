"""Programs: a model recorded once for an input shape, and replayed for later batches."""
