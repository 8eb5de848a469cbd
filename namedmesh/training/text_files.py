"""Reading the text files that users give."""

from pathlib import Path

from namedmesh.core.errors import Error


def read_text(path: Path | None) -> str:
    """UTF-8, without a byte-order mark and with any line ending as a line feed.

    None stands for standard input.
    """
    name = path or "standard input"
    try:
        with open(path or 0, encoding="utf-8-sig", closefd=path is not None) as file:
            text = file.read()
    except (OSError, UnicodeDecodeError) as cause:
        raise Error(f"cannot read {name} as UTF-8 text: {cause}") from None
    if "\0" in text:
        raise Error(f"{name} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text
