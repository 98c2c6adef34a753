"""The pool faces nothing here: decisions and options, with the time given by hand."""
