"""From a file or a frame to rows. `formats.py` picks the reader."""
