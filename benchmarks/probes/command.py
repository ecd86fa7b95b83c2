"""The peak resident memory of one `strida` command."""

import json
import sys

from benchmarks.probes import memory_bytes
from strida.cli.main import main

if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except SystemExit as stop:
        if stop.code:
            raise
    print(json.dumps({"peak": memory_bytes("VmHWM")}))
