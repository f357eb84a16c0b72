"""Reads records, and makes tables, plots and pages of them. It needs no GPU."""
