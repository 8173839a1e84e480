"""From stored scores to summaries and verdicts."""
