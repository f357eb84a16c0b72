"""`precision="screened"`: every logit in FP8, and the few that carry weight again in full. See docs/screened.md."""
