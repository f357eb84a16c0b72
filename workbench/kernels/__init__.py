"""The kernel families. Nothing here imports from the rest of the package."""
