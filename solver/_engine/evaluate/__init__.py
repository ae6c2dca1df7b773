"""Residuals and their derivatives, by programs or by torch."""
