"""Checks, times and weighs functions of tensors. It knows no kernel."""
