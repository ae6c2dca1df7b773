"""Equality and inequality constraints."""
