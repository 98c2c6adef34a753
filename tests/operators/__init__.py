"""The pool faces its operators: the commands, the URL plugin, the metrics and the manual."""
