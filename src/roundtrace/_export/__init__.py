"""Where telemetry goes, and how it is delivered before the process ends."""

from roundtrace._base.safety import RECORDING_MODULES

RECORDING_MODULES.append(__name__)
