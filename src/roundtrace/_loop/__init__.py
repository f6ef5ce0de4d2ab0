"""The logic of an agent's loop: which calls are open, what the guards decide, what is sent.

Everything here takes and returns plain data. It has no OpenTelemetry, no lock and no clock, so a
test or a replay can drive a `Loop` by itself.
"""
