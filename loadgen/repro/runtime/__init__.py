"""The code that runs in a repro.py. loadgen never runs it, but copies from it what each script needs.

It must run on Python 3.8 with the standard library, and so must every definition that it imports from loadgen. Its
comments are read by the maintainer of a server, who has never heard of loadgen.
"""
