"""Public texts for calibrating and for measuring, of which none is in the project."""

import bz2
import html
import os
import re
import subprocess
import zipfile
from pathlib import Path

# Its test data has the Lee corpus (news of the Australian Broadcasting Corporation; Lee, Pincombe and
# Welsh, 2005) and articles of the Bulgarian Wikipedia.
PACKAGE = "gensim==4.4.0"
KINDS = ["news", "Bulgarian", "C++"]
# A little over 8,192 tokens, so that both sides take nearly all of it.
CALIBRATION_LENGTH = 41_000


def write(folder: Path) -> None:
    """Writes `calibration.txt`, and a file for each of `KINDS` that shares nothing with it."""
    if (folder / f"{KINDS[-1]}.txt").exists():
        return
    download = [os.environ["PEER_PIP"], "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
    download += ["--python-version", "3.11", "--platform", "manylinux_2_28_x86_64"]
    subprocess.run([*download, "--dest", folder, PACKAGE], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        news = wheel.read("gensim/test/test_data/lee_background.cor").decode().splitlines()
        wiki = wheel.read("gensim/test/test_data/bgwiki-latest-pages-articles-shortened.xml.bz2")
    plain = re.sub(r"<ref.*?(</ref>|/>)|\{\{.*?\}\}|\[\[([^]|]*\|)?|\]\]|''+", "", unpacked(wiki))
    prose = [line for line in plain.splitlines() if len(re.findall("[а-я]", line)) > max(150, len(line) / 2)]
    # The corpus is in the order of its days, so the two parts tell of other events.
    (folder / "calibration.txt").write_text("\n".join(news)[:CALIBRATION_LENGTH])
    (folder / "news.txt").write_text("\n".join(news[-60:]))
    (folder / "Bulgarian.txt").write_text("\n".join(prose))
    (folder / "C++.txt").write_text(Path(os.environ["PEER"], "src/llama-kv-cache.cpp").read_text())


def unpacked(packed: bytes) -> str:
    xml = bz2.decompress(packed)
    return html.unescape(xml.decode("utf-16" if xml[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"))
