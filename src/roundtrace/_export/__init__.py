"""Where telemetry goes, and how it is delivered before the process ends."""
