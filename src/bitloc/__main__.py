import sys

from bitloc.cli.main import program

sys.exit(program())
