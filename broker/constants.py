"""Values that Python and the Lua scripts must agree on. Scripts see these as `CONST.<NAME>`."""

QUARANTINE_CRASHES = 2
"""A run whose workers have died this many times in a row is quarantined: a worker takes only one such run at a time."""

# A wake-up is a number of ready runs, or one of these marks, a subject, a newline and a detail.
WAKEUP_FORCED_ENDING = "!"  # a run's id, and its ending as JSON
WAKEUP_COOLDOWN = "~"  # a model's digest, and for how many milliseconds to leave it alone
WAKEUP_STEERED = "+"  # the id of a run for which a message waits, and no detail

CLAIMED_ENTRIES = 50
"""How many entries of a run's thread come with its claim, which spares most runs a round trip."""

DEFAULT_TENANT = ""
"""The name under which the default caps are stored. No tenant can have it."""

ORPHANED = "Its parent run ended."
"""The error of a sub-agent that is cancelled because an ancestor is ending."""

WRITE_RECEIPT_MS = 20_000
"""How long the receipt of a submit or a decision lasts. A client asks for it sooner than that, or gives up."""

THREADS_IN_A_RANGE = 512
"""A range of the thread index is split at this size. A listing reads up to two ranges whole, and glances at others."""
