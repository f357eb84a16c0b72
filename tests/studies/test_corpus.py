import gzip
import json

import pytest

from workbench.studies import corpus


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return corpus.read(str(folder / name)).content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, end):
    assert read(tmp_path, "notes.md", f"né{end}two".encode(encoding)) == "né\ntwo"
    rows = [{"id": "x", "text": "né\u2028e"}, "bare", {"prompt": "p", "completion": "c"}]
    rows.append({"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}, {"content": "there"}]})
    lines = (end * 2).join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert read(tmp_path, "a.JSONL", lines.encode(encoding)) == "né\u2028e\n\nbare\n\np\nc\n\nhi\nthere"


def test_only_the_start_of_a_long_file_is_read(tmp_path):
    assert len(read(tmp_path, "a.jsonl", b'{"text": "0123456789"}\n' * 50_000 + b"broken")) == corpus.CHARACTERS
    assert len(read(tmp_path, "a.txt", b"x" * 10**6 + b"\xff")) == corpus.CHARACTERS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "text".encode("utf-16"), "a.txt, which is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0), "not UTF-8"),
        ("a.txt", b" \n", "holds no text"),
        ("a.jsonl", b'"one"\n\n{"text": ', "line 3 of a.jsonl is not JSON"),
        ("a.jsonl", b'{"question": "q"}', "line 1 of a.jsonl has no text in any of the fields text, "),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, name, content)


def test_a_missing_file_and_the_built_in_text(tmp_path):
    with pytest.raises(ValueError, match="absent, which cannot be read: No such file"):
        corpus.read(str(tmp_path / "absent"))
    assert len(corpus.read(None).content.split()) > 3000
