"""One module a notebook, and what they share: parameters, the run and its record."""
