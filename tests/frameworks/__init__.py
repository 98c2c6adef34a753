"""The pool faces the real frameworks of the recipes. Run these with `tox -e frameworks`."""
