"""``python -m lightning_rec`` is ``lightning-rec``."""

from lightning_rec.cli import main

if __name__ == "__main__":
    main()
