"""The results directory of a study or a campaign: its schema, reader and writer."""
