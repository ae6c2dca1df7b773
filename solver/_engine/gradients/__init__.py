"""The backward modes."""
