import sys

from dal3d.cli import main

sys.exit(main())
