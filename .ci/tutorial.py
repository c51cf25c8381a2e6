"""Follow a tutorial in the current folder, which it installs from: tutorial.py PAGE.md

A code block is added to the file that the text before it names last. In a console block, each
command must print the lines under it, where `...` stands for anything, and must fail only if they
start with `Error:`.
"""

import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"(.*?)^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def run(command: str, expected: list[str]) -> None:
    print("$", command, flush=True)
    result = subprocess.run(
        command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    printed = result.stdout + result.stderr
    if bool(result.returncode) != any(line.startswith("Error:") for line in expected):
        sys.exit(f"{printed}\nThe command exited with {result.returncode}")
    for line in expected:
        if not re.search(".*".join(re.escape(part.strip()) for part in line.split("...")), printed):
            sys.exit(f"{printed}\nThe command did not print: {line}")


def follow(page: Path) -> None:
    blocks = BLOCK.findall(page.read_text("utf-8"))
    if not blocks:
        sys.exit(f"{page} has no code")
    for before, language, code in blocks:
        if language == "console":
            for step in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]:
                command, *expected = step.splitlines()
                run(command, expected)
        elif named := re.search(r"`([\w.]+)`:\s*\Z", before):
            with Path(named[1]).open("a", encoding="utf-8") as file:
                file.write(f"{code}\n\n")
        else:
            sys.exit(f"No file is named for this block:\n{code}")


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
