"""Intervals and tests. Pure functions of numbers."""
