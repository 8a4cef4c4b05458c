"""Runs the step that `watch` kept, and says where its fault comes from."""
