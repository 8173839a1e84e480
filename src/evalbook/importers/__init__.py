"""From a table, a log or traces that were made elsewhere to an experiment's runs."""
