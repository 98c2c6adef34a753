"""The pool faces forks, signals, exits and a Postgres or network that fails."""
