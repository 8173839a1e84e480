"""Shows results: in a terminal, in a notebook and in files."""
