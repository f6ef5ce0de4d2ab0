"""Hooks that record nothing, but keep us working beside frameworks and other instrumentation."""
