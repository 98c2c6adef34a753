"""The pool faces event loops that cancel, block, pause and end."""
