"""The minimisation loop."""
