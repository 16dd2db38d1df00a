import numpy as np
from numpy.typing import NDArray

def round_rows(
    format: tuple[int, int, int, int, int, int, bool, bool],
    table: NDArray[np.float32],
    effort: int,
    weights: NDArray[np.float32],
    importance: NDArray[np.float32],
    feedback: NDArray[np.float32],
    codes: NDArray[np.uint8],
    grids: NDArray[np.float32],
    vectorised: bool,
    /,
) -> None: ...
