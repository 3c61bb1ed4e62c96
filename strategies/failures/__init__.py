"""Ends every rank when one fails, and lets them start again."""
