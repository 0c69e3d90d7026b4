"""Kernels: algorithms, their schedule templates, and the cost model that picks among them."""
