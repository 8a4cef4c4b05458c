"""Keeps a run from changing the user's files and from uploading, while what the script does still works."""
