"""The fresh process in which one candidate is measured."""

import sys
from pathlib import Path

from ft_recipes.profiling.worker import main

if __name__ == "__main__":
    main(Path(sys.argv[1]))
