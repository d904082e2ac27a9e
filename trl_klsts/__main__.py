"""`python -m trl_klsts`, which is also what launchers start."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
