"""The factorisers."""
