"""Calls with an input that requires grad. No other call comes here.

Each runs without autograd, and then gives its results a backward, which is a call of the library.
"""
