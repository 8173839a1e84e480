"""What a store holds. Times are microseconds since 1970, and users' values are JSON text.

Rows are named tuples in the order of their table's columns, since millions pass through.
"""
