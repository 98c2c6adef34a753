"""The pool faces each real driver and its server, beside QueuePool where they must agree."""
