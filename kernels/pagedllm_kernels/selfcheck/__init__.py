"""Holding the Triton kernels to the reference on the user's own card, and replacing those that fail.

A *trial* runs some kernels at one model's shapes, at sizes that reach each of their compiled forms.
"""
