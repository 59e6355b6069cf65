"""Run the code blocks of the how-to pages.

`python -m tests.how_to DIRECTORY [PAGE ...]` uses the `underwood` on PATH and only the standard library, so it can also
test an installation.
"""

import re
import subprocess
import sys
from pathlib import Path

HOW_TO_DIRECTORY = Path(__file__).parents[1] / "docs/how-to"


def run_how_to_page(page, directory, environment=None):
    """Save each block that starts with a file name, run each `sh` block, and return the latter's outputs."""
    outputs = []
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (HOW_TO_DIRECTORY / f"{page}.md").read_text(), re.DOTALL):
        if language == "sh":
            process = subprocess.run(
                ["bash", "-ec", text], cwd=directory, env=environment, capture_output=True, text=True
            )
            assert process.returncode == 0, text + process.stdout + process.stderr
            outputs.append(process.stdout)
        elif language != "text":
            (directory / re.match(r"# (\S+)\n", text)[1]).write_text(text)
    return outputs


if __name__ == "__main__":
    for name in sys.argv[2:] or sorted(path.stem for path in HOW_TO_DIRECTORY.glob("*.md")):
        print(*run_how_to_page(name, Path(sys.argv[1])), sep="\n", flush=True)
