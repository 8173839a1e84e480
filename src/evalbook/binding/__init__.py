"""From users' functions to steps that the engine can call, and from their results to records."""
