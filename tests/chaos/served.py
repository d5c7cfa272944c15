"""What a worker process of the rig imports."""

import os

from tests.chaos.app import make_app
from tests.chaos.ledger import Ledger
from tests.chaos.sabotage import SABOTAGES

if without := os.environ.get("CHAOS_WITHOUT"):
    SABOTAGES[without]()

app = make_app(Ledger(os.environ["CHAOS_FOLDER"]), os.environ["CHAOS_MODEL"])
