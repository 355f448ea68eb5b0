"""Packed graphs: cleaning, the store, splits, encoding and batching."""
