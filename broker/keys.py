"""The name of every key and channel, in each namespace."""

from functools import cache

from runlane.schemas.base import DEFAULT_NAMESPACE, digest


class Keys:
    """One namespace's names, from `await broker.keyspace()`. Scripts see them as `KEY.<name>`.

    A name that ends in a colon is a prefix. All are written here as the default namespace has them on a Redis that is
    no cluster. Anywhere else they begin with `{<namespace>}:`, a hash tag, which keeps a namespace in one slot.
    """

    # The public ones
    QUEUE = "runlane:queue:"  # + queue; arq's sorted set of unfinished runs, scored by their next timer
    EVENTS = "runlane:events:"  # + run; stream: the journal
    TRACES = "runlane:traces"  # stream: the events of all runs
    RESULTS = "runlane:results"  # stream: one entry per finished run
    REQUESTS = "runlane:requests"  # stream: one entry each time a run asks for a person
    ARQ_JOB = "arq:job:"  # + run
    ARQ_RESULT = "arq:result:"  # + run
    ARQ_ABORT = "arq:abort"

    # A run
    RUN = "runlane:run:"  # + run; hash, described in lua/include/runs/hash.lua
    INBOX = "runlane:inbox:"  # + run; hash: `ask:<request>`, `got:<request or child run>`, and `job` (see hash.lua)
    # An inbox also has the run's files, as `file:<id>`, and `open:<callback>` for each call that awaits one.
    FORKS = "runlane:forks:"  # + thread key, or a digest of a run that has no thread; list of its forks
    PENDING = "runlane:pending:"  # + `all`, `tenant:<tenant>`, `run:<run>` or `questions:<run>`; requests by expiry
    INDEX = "runlane:index:"  # + `all`, `status:<s>`, `agent:<a>` or `tenant:<t>`; runs by creation time
    EXPIRY = "runlane:expiry"  # finished runs by the time they expire, for clearing the indexes
    EXPIRY_LOCK = "runlane:tidy:"  # + digest of queues and their retention; a worker is applying it
    PROMPTS = "runlane:prompts"  # hash: the instructions and tools that an agent's runs share, by digest

    # A thread
    THREAD_LOG = "runlane:thread:log:"  # + thread key; list of entries
    THREAD_BASE = "runlane:thread:base:"  # + thread key; the log position of the latest compaction
    THREAD_FILES = "runlane:thread:files:"  # + thread key; hash: `file:<id>`
    THREAD_RUNS = "runlane:thread:runs:"  # + thread key; list of unfinished runs, the active one first
    THREAD_INTERRUPTED = "runlane:thread:interrupted:"  # + thread key; its runs yet to be marked as interrupted
    THREADS = "runlane:threads:all"  # threads by their latest message, as in lua/include/runs/thread_index.lua
    TENANT_THREADS = "runlane:threads:tenant:"  # + tenant; the same for just that tenant
    THREADS_BY_NAME = "runlane:threads:names:"  # + tenant; the same in the order of their names
    THREAD_RANGE_STARTS = "runlane:threads:starts:"  # + tenant; those of its names with which a range begins
    THREAD_RANGE = "runlane:threads:range:"  # + tenant TAB the first thread's key; a range of names, by latest message
    THREAD_UPKEEP = "runlane:threads:upkeep"  # hash: how far that index has been filled from old runs, and swept

    # Business keys
    BUSINESS_KEY = "runlane:key:"  # + digest; hash
    UNKNOWN_KEYS = "runlane:unknown-keys"  # sorted set of digests

    # Ready runs
    LANE = "runlane:lane:"  # + queue:agent:kind:tenant; runs by the time they became ready
    ROTATION = "runlane:rotation:"  # + queue:agent; lanes by their turn, as in lua/include/queue/rotation.lua
    SET_ASIDE = "runlane:set-aside:"  # + tenant; hash: the turn that each of its held lanes had
    TURN = "runlane:turn"  # counter
    BACKLOG_AGENTS = "runlane:backlog-agents:"  # + queue; the agents that have a lane
    BACKLOG = "runlane:backlog"  # hash: ready runs per queue
    SERVED = "runlane:served:"  # + queue; agents by when their last worker's lease ends
    SCREENED = "runlane:screened:"  # + queue; set of the agents that have `on_input`, as their workers last said
    UNSERVED = "runlane:unserved:"  # + queue; hash: since when no live worker has had an agent
    INTAKE_LOCK = "runlane:intake:"  # + queue
    CRON = "runlane:cron:"  # + digest of the schedules; a stock arq queue

    # Workers. A holder is a worker, or a client that is ending a run.
    LEASES = "runlane:leases"  # holders by when their lease ends
    WORKERS = "runlane:workers"  # hash: what each worker last said of itself
    CLAIMED = "runlane:held:"  # + holder; hash of its runs
    RECEIPT = "runlane:receipt:"  # + holder; the reply to its last commit
    SERVES = "runlane:serves:"  # + worker; set of its agents
    IDLE = "runlane:idle:"  # + queue; workers by free slots
    OFFERS = "runlane:offers:"  # + worker; set of runs that another build has declined
    DEPARTED = "runlane:departed:"  # + queue; `<agent>:<build>` by when a worker of that build last left
    WAKEUPS = "runlane:bell:"  # + worker; list of wake-ups

    # What operators set
    RETENTION = "runlane:retention"  # JSON
    THREAD_RETENTION = "runlane:retention:applied"  # milliseconds; what stored threads were last shortened to
    PAUSED = "runlane:paused"  # set of queues
    MAX_BACKLOG = "runlane:max-backlog"  # hash by queue
    TENANT_CAPS = "runlane:tenant-caps"  # hash by tenant; the empty name holds the default
    DEFAULT_CAPS_CHANGED = "runlane:default-caps-changed"  # when, in milliseconds
    TENANT_RUNNING = "runlane:tenant-running"  # hash by tenant
    TENANT_SPEND = "runlane:tenant-spend:"  # + UTC day number; hash by tenant
    TENANT_MONTHLY_SPEND = "runlane:tenant-monthly-spend:"  # + the day number of a month's first; hash by tenant
    TENANT_LATER_CAPS = "runlane:tenant-later-caps"  # beside TENANT_CAPS: those that the first release cannot read

    # Limits across the fleet
    RATE_BOOKINGS = "runlane:pace:"  # + model digest; hash: until when its rate is booked. See lua/fleet/pace.lua
    PERMITS = "runlane:seats:"  # + tool; set of the calls under way

    # What workers leave for operators
    REPLICA_SHAPE = "runlane:replica-shape"  # hash by queue: its latest worker's size, for scaling from zero
    STATS = "runlane:stats:"  # + seconds in a bucket:its number; JSON of counts
    STATS_RECEIPT = "runlane:stats-receipt:"  # + worker; the number of its last addition
    ENDED_BY_CLIENTS = "runlane:ended-by-clients:"  # + queue; list of runs for a worker to count
    TICKS = "runlane:ticks"  # schedules by their latest tick

    # Tracing, only while workers run with --otel
    UNTRACED = "runlane:untraced:"  # + queue:agent; finished runs by when their spans are due to be sent
    UNTRACED_CURSOR = "runlane:untraced-cursor"  # the id of the last result that was filed there

    # Only under an archive
    ARCHIVE = "runlane:archive"  # hash: its `id`, whose turn it is to write to it, and how far it has taken over
    UNARCHIVED = "runlane:archive:owed"  # finished runs that it lacks, by when they ended
    HOT = "runlane:archive:hot"  # finished runs that both it and Redis have, by when they ended
    IDLE_THREADS = "runlane:archive:idle"  # thread keys, by when they fell idle
    THREAD_NAMES = "runlane:archive:names"  # hash by thread key: the tenant and name of each idle thread
    ARCHIVED_THREADS = "runlane:archive:threads:"  # + the start of a thread key; set: those that have left Redis
    THREAD_DRAFT = "runlane:archive:draft:"  # + thread key; list: a log on its way back

    EXPORTS = "runlane:exports"  # hash by name: how far each export that follows has come

    # Webhooks
    OUTBOX = "runlane:outbox:messages:"  # + name; hash: `<id>` is the body, `failures:<id>` a count
    OUTBOX_DUE = "runlane:outbox:due:"  # + name; message ids by their next attempt

    # Replicas and memory
    SERVER = "runlane:server"  # hash, described in lua/server/note.lua
    WRITTEN = "runlane:written:"  # + receipt; a server that has it has the write that left it

    SCRATCH = "runlane:scratch"  # exists only while a script runs

    # Channels, beside one named after each stream
    EXITED = "runlane:settled:"  # + run; it parked or ended
    PULSE = "runlane:pulse"  # nothing is published there; subscribing proves that a connection lives

    def __init__(self, namespace: str, clustered: bool) -> None:
        self.clustered = clustered
        self.prefix = f"{{{namespace}}}:" if clustered or namespace != DEFAULT_NAMESPACE else ""
        self.declared = (f"{self.prefix}runlane:never:1", f"{self.prefix}runlane:never:2") if clustered else ()
        """What each script declares. As neither key ever exists, a cluster refuses the script whole while the slot
        moves. One that named a key which had yet to move would be let in, and stopped half-way at one that had."""
        for name, key in vars(Keys).items():
            if name.isupper():
                setattr(self, name, self.prefix + key)


@cache
def keys_of(namespace: str, clustered: bool) -> Keys:
    """Always the same object, so that a process builds each script once for a namespace."""
    return Keys(namespace, clustered)


def thread_key(tenant: str | None, thread: str) -> str:
    return digest(tenant, thread)


def digest_within(namespace: str, *parts: object) -> str:
    """For a name that other systems see, such as an idempotency key, where two namespaces must not be confused."""
    return digest(*parts) if namespace == DEFAULT_NAMESPACE else digest(*parts, namespace)
