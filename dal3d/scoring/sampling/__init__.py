"""Run the Monte Carlo dropout or ensemble passes over a batch."""
