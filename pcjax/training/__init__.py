"""One trainer for classifiers and autoencoders, and CoSA's prototypes."""
