"""Calling the user's model: one interface, and what lies behind it."""
