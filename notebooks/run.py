"""Execute the notebooks, each in an empty folder.

python notebooks/run.py           all of them, saved with their outputs
python notebooks/run.py 1 npu     those with these words in their names
python notebooks/run.py --quick   on a small budget, two at a time, and not saved: a check that they still run
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

FOLDER = Path(__file__).resolve().parent


def execute(path: Path, quick: bool) -> bool:
    notebook, started = nbformat.read(path, as_version=4), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        manager = AsyncKernelManager(transport="ipc", ip=f"{folder}/kernel")
        client = NotebookClient(notebook, manager, timeout=600, record_timing=False)
        # The kernel is started as "python", which must be this one.
        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        settings = {"PATH": search_path, "TILESCOUT_LOGS": "tilescout_logs", "TILESCOUT_QUICK": "1" * quick}
        try:
            client.execute(env=os.environ | settings, cwd=folder, cleanup_kc=True)
        except CellExecutionError as error:
            print(f"{path.name} failed:\n{error}", flush=True)
            return False
    if not quick:
        for cell in notebook.cells:
            # A finished search leaves its line of progress empty.
            if "outputs" in cell:
                cell.outputs = [each for each in cell.outputs if each.get("data") != {"text/plain": ""}]
        nbformat.write(notebook, path)
    print(f"{path.name}: {time.monotonic() - started:.0f} s, {path.stat().st_size // 1000} kB", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--quick", action="store_true", help="the same as setting TILESCOUT_QUICK")
    options = parser.parse_args()
    quick = options.quick or bool(os.environ.get("TILESCOUT_QUICK"))
    everything = sorted(FOLDER.glob("*.ipynb"))
    for name in options.names:
        if not any(name in path.name for path in everything):
            parser.error(f"no notebook has {name} in its name: {', '.join(path.name for path in everything)}")
    paths = [path for path in everything if not options.names or any(name in path.name for name in options.names)]
    # Timings that are kept need the machine to themselves.
    with ThreadPoolExecutor(2 if quick else 1) as pool:
        sys.exit(0 if all(list(pool.map(lambda path: execute(path, quick), paths))) else 1)


if __name__ == "__main__":
    main()
