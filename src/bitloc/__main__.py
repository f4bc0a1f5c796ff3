import sys

from bitloc.cli.main import main

sys.exit(main())
