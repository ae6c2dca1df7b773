"""Constraints c = 0 and c ≤ 0, by sequential quadratic programming. `sqp.py` describes the method."""
