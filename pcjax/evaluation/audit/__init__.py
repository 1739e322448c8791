"""The audit: a versioned attack suite, its accuracy curves and its sanity checks."""
