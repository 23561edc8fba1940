"""What is said about the command line itself, and about its output."""

from loadgen.text import one_line


def given_twice(flag: str) -> str:
    return f"{one_line(flag)} was given more than once, with different values. Only the last is used."


def output_lost(error: OSError) -> str:
    return f"The output is incomplete: cannot write to stdout: {error.strerror}."
