"""`workbench sweep`: each op on random cases that nothing was tuned to. See docs/sweep.md."""
