"""Conversations between an agent and a simulated user, as ordinary tasks."""
