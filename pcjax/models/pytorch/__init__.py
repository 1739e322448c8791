"""PyTorch models: weight import (`convert`) and wrapped modules (`wrapper`)."""
