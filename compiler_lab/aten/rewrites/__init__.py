"""Rewrites of the forward that must come before it is differentiated."""
