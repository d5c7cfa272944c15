"""The examples' model: the one that RUNLANE_EXAMPLE_MODEL names as "provider:name", or else a scripted stand-in."""

import os

from runlane.examples.stand_in import StandIn
from runlane.worker.models import Model

MODEL: str | Model = os.environ.get("RUNLANE_EXAMPLE_MODEL") or StandIn()
