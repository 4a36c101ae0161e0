"""Translates other libraries' trainers into a source of steps, an objective and hooks for the one loop."""
