"""The `roundtrace` command."""
