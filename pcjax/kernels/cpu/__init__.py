"""Variants for CPUs, which keep intermediates in the cache and vectorise well."""
