"""How the loops over pixels are compiled."""

import numba

# A sum may be reordered, and a division by zero is not looked for: either would keep a loop from being vectorised.
compiled = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract", "nnan", "nsz"})
