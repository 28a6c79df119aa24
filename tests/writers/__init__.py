"""Has other libraries write cases in their own interpreter, and compares what we read with their numbers."""

import pathlib
import subprocess
import sys
import tempfile


def check(python, script, arguments, compare):
    """Exits with 1 unless `compare` agrees with every case that the script writes."""
    with tempfile.TemporaryDirectory() as folder:
        command = [python, pathlib.Path(__file__).with_name(script), folder, *arguments]
        subprocess.run(command, check=True, stdout=sys.stderr)
        results = {case.name: compare(case) for case in sorted(pathlib.Path(folder).iterdir())}
    for name, (agrees, outcome) in results.items():
        print(f"{'ok  ' if agrees else 'FAIL'} {name}: {outcome}")
    sys.exit(not results or not all(agrees for agrees, _ in results.values()))
