"""Turns an objective's variables and costs into the engine's plan."""
