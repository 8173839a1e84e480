"""Two rule-based systems that route support messages, and the examples to try them on."""
