"""The fast CPU engine: Numba kernels that take many optimiser steps in one call."""
