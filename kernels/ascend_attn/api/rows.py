"""The row ops."""
