import numpy as np
import pytest

import namedmesh as nm
from namedmesh.training import data
from namedmesh.training.data import ByteCorpus

TEXT = "".join(f"línea {number}\n" for number in range(500))


def corpus(tmp_path, content):
    (tmp_path / "a [1].txt").write_bytes(content)
    return ByteCorpus(str(tmp_path / "a [1].txt"))


@pytest.mark.parametrize(
    "saved", [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode(), TEXT.rstrip().encode()]
)
def test_a_file_as_people_save_it(tmp_path, saved):
    found, clean = corpus(tmp_path, saved), corpus(tmp_path, TEXT.encode())
    assert (found.training.tobytes(), found.held_out.tobytes()) == (
        clean.training.tobytes(),
        clean.held_out.tobytes(),
    )


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_another_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(nm.Error, match=r"a \[1\].txt.*UTF-8"):
        corpus(tmp_path, TEXT.encode(encoding))


def test_no_files_too_little_and_too_much(tmp_path, monkeypatch):
    with pytest.raises(nm.Error, match="no file matches"):
        ByteCorpus(str(tmp_path / "*.txt"))
    with pytest.raises(nm.Error, match="too short"):
        corpus(tmp_path, b"").require_length(8)
    monkeypatch.setattr(data, "MAX_BYTES", 100)
    with pytest.raises(nm.Error, match="limit"):
        corpus(tmp_path, TEXT.encode())


def test_held_out_text_is_never_trained_on(tmp_path):
    found = corpus(tmp_path, b"a" * 1900 + b"b" * 99)
    assert set(found.held_out_windows(16, 100).ravel()) == {ord("b")}
    batches = found.training_batches(8, 16, seed=0)
    assert set(np.ravel([next(batches) for _ in range(50)])) == {ord("a")}
