import numpy as np
from numpy.typing import NDArray

def search(
    codebook: NDArray[np.int16], targets: NDArray[np.int16], symbols: NDArray[np.uint8], bits: int, vectorised: bool, /
) -> None: ...
