"""Turns records into spans and metrics, and decides where they go."""
