"""Keep N requests in flight or follow a schedule, and emit a record for each."""
