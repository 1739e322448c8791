"""File formats, data sets, the model's coordinate frame and synthetic shapes."""
