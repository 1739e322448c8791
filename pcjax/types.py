"""The array types that pcjax shares. `Host` types are NumPy arrays."""

import numpy as np
from jaxtyping import Array, Bool, Float, Int

Cloud = Float[Array, "n 3"]
Clouds = Float[Array, "b n 3"]
Mask = Bool[Array, " n"]
Label = Int[Array, ""]
Labels = Int[Array, " b"]
Logits = Float[Array, " classes"]

# With any number of leading batch axes, as the networks take and return them.
BatchedCloud = Float[Array, "*batch n 3"]
BatchedLogits = Float[Array, "*batch classes"]

HostCloud = Float[np.ndarray, "n 3"]
HostClouds = Float[np.ndarray, "b n 3"]
HostLabels = Int[np.ndarray, " b"]
