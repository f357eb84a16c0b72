"""One module a notebook, and what they share: parameters, the run and its record."""

import warnings

# The Hub's client looks for notebook widgets as it is imported, and the warning would land in a report.
warnings.filterwarnings("ignore", "IProgress not found")
