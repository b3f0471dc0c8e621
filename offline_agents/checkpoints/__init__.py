"""Saves, loads, resumes and migrates training runs."""
