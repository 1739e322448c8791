"""Networks, their checkpoints, and the `Classifier` that attacks see."""
