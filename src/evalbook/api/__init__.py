"""The public functions and handles. Import them from `evalbook`."""
