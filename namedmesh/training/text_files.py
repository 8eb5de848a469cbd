"""Reading the text files that users give."""

from pathlib import Path

from namedmesh.core.errors import Error


def read_text(path: Path) -> str:
    """UTF-8, without a byte-order mark and with any line ending as a line feed."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as cause:
        raise Error(f"cannot read {path} as UTF-8 text: {cause}") from None
    if "\0" in text:
        raise Error(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text
