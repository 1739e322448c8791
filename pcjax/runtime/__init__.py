"""Hardware detection, distributed processes, batched execution and host callbacks."""
