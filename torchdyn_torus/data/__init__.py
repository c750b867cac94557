"""Recordings as users pass them, checked and put in order."""
