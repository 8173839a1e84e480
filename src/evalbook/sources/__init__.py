"""From files, data frames and iterables to examples, all by way of rows."""
