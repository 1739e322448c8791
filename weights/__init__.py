"""Bundled checkpoints, a folder each; installed as `pcjax.weights`."""
