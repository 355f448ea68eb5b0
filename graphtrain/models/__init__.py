"""The network, its layers and its pools."""
