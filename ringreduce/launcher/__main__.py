import sys

from ringreduce.launcher.cli import main

sys.exit(main())
