"""A live run: its lock, its clock and its spans, around the loop's logic."""

from roundtrace._base.safety import RECORDING_MODULES

RECORDING_MODULES.append(__name__)
