"""`python -m gateway` is the `batchgate` command."""

import sys

from gateway.cli import main

sys.exit(main())
