"""`python -m fastdg`."""

from fastdg.cli import program

if __name__ == "__main__":
    raise SystemExit(program())
