"""Where datasets and results live: one protocol, and its implementations."""
