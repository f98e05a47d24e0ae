"""Runs the networks that see pixels in TorchServe."""
