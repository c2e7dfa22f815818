"""Link each scene of Astyx into a directory of its own, so that a study can hold scenes out.

    python studies/split_astyx.py ASTYX OUTPUT

ASTYX is in OpenPCDet's custom layout. Its scenes.txt has each scene's first and last frame.
"""

import sys
from pathlib import Path

source, output_directory = (Path(argument).absolute() for argument in sys.argv[1:])
for line in (source / "scenes.txt").read_text("utf-8").splitlines():
    first, last = map(int, line.split())
    for path in (*source.glob("points/*"), *source.glob("labels/*")):
        if first <= int(path.stem) <= last:
            link = output_directory / f"scene-{first:03}" / path.relative_to(source)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
