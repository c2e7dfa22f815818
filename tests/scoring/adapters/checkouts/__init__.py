"""Tests against checkouts of the real frameworks; docs/frameworks.md says how to run them."""
