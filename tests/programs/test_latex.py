"""A program's listing for a paper."""

import re
import shutil
import subprocess

import pytest

import mechstat

COMMENT = r"50% of $x_1^2 & {a}--~ \end{flushleft} \input{secret} ^^5cpar <b> ?` R²"
PROGRAM = mechstat.Program(f"""# mechstat program 1
inputs = Tokens(vocab=3)
# {COMMENT}
one_back = gather(token, score=9 * back(1), heads="L0H1")  # {COMMENT}
output = [one_back[0], -one_back[1], 0]
""")


def test_the_listing_reads_back_as_the_program_and_has_no_command_of_the_users():
    body = PROGRAM.to_latex().splitlines()[1:-1]
    lines = [re.fullmatch(r"\\hangindent=3em\\noindent\\mbox\{~*\}(.*)\\par", line)[1] for line in body]
    bare = [re.sub(r"\\textsl\{(.*)\}$", r"\1", line).replace("-{}", "-") for line in lines]
    assert not re.search(r"[\\{}$&#^_%~]", re.sub(r"\\symbol\{\d+\}", "", "".join(bare)))
    texts = [re.sub(r"\\symbol\{(\d+)\}", lambda match: chr(int(match[1])), line) for line in bare]
    assert mechstat.Program("\n".join(texts)) == PROGRAM


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler")
def test_latex_typesets_the_listing(tmp_path):
    document = rf"\documentclass{{article}}\begin{{document}}{PROGRAM.to_latex()}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document, "utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    text = subprocess.run(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert text.stdout.count(r"\input{secret}") == 2
    assert "one_back = gather(token, score=9 * back(1)," in text.stdout
