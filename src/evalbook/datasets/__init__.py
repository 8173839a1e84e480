"""From rows to a dataset's examples, and edits of those."""
