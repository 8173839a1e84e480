"""Tells whether a task or evaluator, with all that it reads, is still the same."""
