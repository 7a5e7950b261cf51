"""Measures a checkpoint's tensors and files, so that the policy can spend a budget of bytes."""
