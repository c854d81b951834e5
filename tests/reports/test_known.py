import pytest

import accy
from reports import read_known

ENTRY = '[[known]]\nsignature = "fuse-1"\nreason = "see the tracker"\n'


@pytest.fixture
def known(tmp_path):
    def known(text, encoding="utf-8"):
        (tmp_path / "known.toml").write_bytes(text.encode(encoding))
        return read_known(tmp_path / "known.toml")

    return known


@pytest.mark.parametrize(
    "text",
    [
        ENTRY,
        ENTRY * 2,
        "\N{BYTE ORDER MARK}" + ENTRY.replace("\n", "\t\r\n\r\n"),
        ENTRY.replace("fuse-1", " fuse-1 ") + 'owner = "compiler team"',
    ],
)
def test_a_file_is_read_however_it_was_saved(known, text):
    assert known(text) == {"fuse-1": "see the tracker"}


def test_a_file_may_accept_nothing(known):
    assert known("# none today\n") == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY.replace("see the tracker", " "), r"entry 1 \(fuse-1\) needs a reason"),
        (ENTRY + ENTRY.replace("signature", "name"), "entry 2 needs a signature"),
        (ENTRY.replace("[[known]]", "[known]"), "'known' is not a list"),
        (ENTRY.replace("[[known]]", "[[knwon]]"), "'knwon' is not an accepted finding"),
        (ENTRY.replace('"fuse-1"', "fuse-1"), ".*line 2"),
        pytest.param("a = " + "[" * 10**5, "it is nested too deeply", id="deep list"),
        pytest.param(ENTRY + "a." * 10**5 + "a = 1", "the key on line 4 is nested", id="deep key"),
    ],
)
def test_a_mistake_is_placed(known, text, message):
    with pytest.raises(accy.AccyError, match=f"known.toml: {message}"):
        known(text)


def test_another_encoding_is_named(known):
    with pytest.raises(accy.AccyError, match="Save it as UTF-8"):
        known(ENTRY, "utf-16")
