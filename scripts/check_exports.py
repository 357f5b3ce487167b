"""Compiles the TikZ of the gallery's figures and opens their PowerPoint files: make export-check

It needs `pdflatex` with TikZ, LibreOffice Impress and `pdftotext`. It leaves the PDFs to look at.
"""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import explorer

GALLERY = Path(__file__).parents[1] / "docs/gallery"
MODELS = runpy.run_path(str(GALLERY / "models.py"))["MODELS"]
MODELS |= runpy.run_path(str(GALLERY / "architectures.py"))["ARCHITECTURES"]
FINISHED = runpy.run_path(str(GALLERY / "finished.py"))["FINISHED"]
AWKWARD = r"50% \$x_1^2\$ & {\input{b}} <#~> $\frac{\alpha}{\sqrt{d_k}} \in \mathbb{R}^{5\%} β$"
GREEK = "αβγδεζηθικλμνξοπρςστυφχψω ΑΒΓΔΘΛΞΠΣΦΨΩ ϵϕ βίας W₁ x² ⊕ ≈ ∞ ± é ℓ ℝ ℒ ′"
DOCUMENT = r"""\documentclass{article}
\usepackage[paperwidth=980bp, paperheight=560bp, margin=5bp]{geometry}
\usepackage{tikz,amsmath,amssymb}
\pagestyle{empty}
\begin{document}\noindent\input{figure}\end{document}
"""


def run(folder: Path, *command: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed in {folder}:\n{done.stdout[-2000:]}{done.stderr}")
    return done.stdout


def check(name: str, folder: Path) -> None:
    computation = explorer.trace(*MODELS[name]())
    if name in FINISHED:
        figure = eval(FINISHED[name][1], {name: computation})
    else:
        figure = computation.draw(fit="slide", title={"unet": AWKWARD, "gpt2": GREEK}.get(name, ""))
    folder.mkdir()
    figure.save(folder / "figure.tex")
    figure.save(folder / "slide.pptx")
    (folder / "paper.tex").write_text(DOCUMENT)
    run(folder, "pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex")
    run(folder, "soffice", "--headless", "--convert-to", "pdf", "slide.pptx")
    words = {node.label.split()[0] for node in figure.nodes if node.kind == "module"}
    for pdf in ("paper.pdf", "slide.pdf"):
        text = run(folder, "pdftotext", pdf, "-")
        if missing := [word for word in words if word.isalnum() and word not in text]:
            sys.exit(f"{folder / pdf} lacks {missing}")
    print(folder)


if __name__ == "__main__":
    results = Path(tempfile.mkdtemp(prefix="exports-"))
    for name in ("gpt2", "unet", "t5", "training", "vae", "lora"):
        check(name, results / name)
