"""The harness that all experiments share."""
