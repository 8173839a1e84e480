"""Writes datasets and experiments to files, row by row."""
