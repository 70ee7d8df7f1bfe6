"""Compiles the extension for the PyTorch that imports it.

PyTorch's C++ interface changes with every build, and pip compiles in an environment of its own, which doesn't have the
user's PyTorch. So the package carries its C++ sources, and the first import beside each PyTorch compiles them.
"""
