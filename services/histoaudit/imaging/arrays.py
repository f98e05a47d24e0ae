"""Names for the arrays that pixel code passes around."""

import numpy as np
from numpy.typing import NDArray

RGB = NDArray[np.uint8]  # (..., height, width, 3)
Mask = NDArray[np.bool_]  # (height, width)
Floats = NDArray[np.float32]
