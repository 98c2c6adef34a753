"""What is exported. The keys of GAUGES and COUNTERS are fields of ``PoolStats``."""

STATES = ("in_use", "idle", "opening", "closing")
CONNECTIONS = "Connections, by state."
CLOSES = "Connections closed, by reason."

# Each has its unit, as OpenTelemetry writes it, and its description.
GAUGES = {
    "cap": ("{connection}", "The most connections that the pool may have."),
    "min_idle": ("{connection}", "Spare connections that the pool keeps ready."),
    "waiting": ("{request}", "Callers waiting for a connection."),
}
COUNTERS = {
    "checkouts": ("{checkout}", "Connections handed out."),
    "timeouts": ("{timeout}", "Checkouts that ran out of time or of room in the queue."),
    "connects": ("{connection}", "Connections opened."),
    "connect_failures": ("{error}", "Connects that failed."),
    "pings_sent": ("{ping}", "Pings sent to the server."),
    "pings_saved": ("{ping}", "Checkouts that needed no ping."),
    "session_resets": ("{reset}", "Returns after which the session was reset."),
    "round_trips_saved": ("{trip}", "Round trips that callers did not wait for."),
}

# The keys are the kinds that ``SmartPool.observe`` reports.
TIMINGS = {
    "wait": "How long a checkout took.",
    "hold": "How long a connection was checked out.",
    "connect": "How long a new connection took to open.",
}
# From a checkout that finds a connection ready, to the default pool_timeout.
BUCKETS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
