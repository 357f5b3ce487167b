"""The flags that `iree-compile` has, and those of them that a user cannot add."""

from __future__ import annotations

import functools
import re

from explorer.compiler import process

_NUMBERS = "it changes what the numbers mean. Cast the model to the type that you want"
_REFUSED = {
    r"demote|promote|numeric-precision|index-bits|use-i32|narrow|int64|quantiz.*-to-": _NUMBERS,
    r"fast-m|unsafe|no-(nans|infs|trapping)|non-finites|denorm|fp-(contract|model)|float-abi": (
        "it lets the compiler give other numbers than PyTorch does"
    ),
    r"input-type|execution-model|bindings|async-entry|abi-|externalize|parameter|mutable"
    r"|link-(embedded|static)|static-library|sanitize|instrument|emit-polyglot|output-format"
    r"|packed-i1|repeat-count": "it changes how the program is called or loaded",
    r"target-(device|backends|triple)|default-device|device-backends": (
        "the target decides that. Use lower() with one of explorer.targets()"
    ),
    r"^(compile-|mlir-|print|help|version|debug|emit-|split-input|verify|stats|time-)|^o$"
    r"|dump|-trace|remarks": "explorer reads the compiler's output. See stages and passes()",
    r"path|linker|plugin|substitute|preprocess-executables|-file|library|spec-|-dir": (
        "it names a file or a program, whose contents the compile cache cannot follow"
    ),
}


@functools.cache
def known() -> dict[str, str]:
    text = process.output_of([process.tool("iree-compile"), "--help-hidden"]).decode()
    names = re.findall(r"^ {2}--?([A-Za-z][\w.-]*)", text, re.M)
    return {
        name: next((why for words, why in _REFUSED.items() if re.search(words, name)), "")
        for name in names
    }
