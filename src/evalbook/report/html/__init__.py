"""HTML for the pages, the one-file reports and notebooks. Jinja2 loads on first use."""
