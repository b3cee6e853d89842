"""Sources of events other than a topic. One worker at a time leases each."""
