"""Searches for better prompts with GEPA, on examples that are kept apart from the final test.

    search -> trials -> the engine
       `----> writer -> the engine

GEPA is seeded, and every run and every reply of the writer is stored. So a resume searches again
from the start, and finds in the store all that was paid for.
"""
