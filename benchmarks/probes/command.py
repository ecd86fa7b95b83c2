"""The peak resident memory of one `strida` command."""

import json

from benchmarks.probes import memory_bytes
from strida.cli.main import program

if __name__ == "__main__":
    try:
        program()
    except SystemExit as stop:
        if stop.code:
            raise
    print(json.dumps({"peak": memory_bytes("VmHWM")}))
