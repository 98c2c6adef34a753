"""The pool faces a fake server, whose every step ends when and how the test says."""
