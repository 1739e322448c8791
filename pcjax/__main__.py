"""`python -m pcjax`."""

import sys

from pcjax.cli.main import main

sys.exit(main())
