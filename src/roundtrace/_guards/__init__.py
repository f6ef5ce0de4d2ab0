"""Pure decisions. Nothing here knows of OpenTelemetry, an SDK or a message format."""
