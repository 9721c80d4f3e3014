import sys

from compiler_lab.cli import main

sys.exit(main())
