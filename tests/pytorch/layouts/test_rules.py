import pytest
from rankscope.frameworks import rules
from rankscope.placements import axes, grid

TEXT = "# Ranks é\n\nranks tp=2 cp=*  # the rest\nsequence zigzag\n"
TEXT += "column *.qkv 2:1:1\nrow *.o partial\n"


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "rules").write_bytes(text.encode(encoding))
    return rules.load(str(tmp_path / "rules"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    loaded = load(tmp_path, TEXT.replace("\n", newline), encoding)
    assert loaded.sizes(8) == [("tp", 2), ("cp", 4)]
    assert loaded.sequence == "zigzag"
    assert loaded.match("layers.3.qkv").blocks == (2, 1, 1)
    assert loaded.match("layers.3.o").flag
    assert loaded.match("layers.3.norm") is None


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "needs a line such as `ranks"),
        ("ranks tp=2\ncolum x", ":2: unknown rule 'colum'; did you mean 'column'"),
        ("ranks ep=2", ":1: 'ep' is not one of"),
        ("ranks tp=0", "tp needs a positive size"),
        ("ranks tp=2 tp=2", "tp is given twice"),
        ("ranks tp=* dp=*", "only one size can be"),
        ("ranks tp=2\nranks dp=2", ":2: there is a `ranks` line already"),
        ("ranks cp=2", "cp needs a line `sequence"),
        ("ranks cp=2\nsequence ring", ":2: expected `sequence zigzag"),
        ("ranks dp=2\nsequence zigzag", "needs cp among the ranks"),
        ("ranks dp=2\nrow x", "need tp among the ranks"),
        ("ranks tp=2\ncolumn x 1:0", ":2: expected `column"),
        ("ranks tp=2\nrow ^x$", ":2: bad sites filter .* is not a site"),
        ("ranks pp=2", "pp needs a line `layers"),
        pytest.param("#" * (rules.MOST_BYTES + 1), "over 1 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, complaint):
    with pytest.raises(rules.RulesError, match=complaint):
        load(tmp_path, text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(rules.RulesError, match=r"cannot read the rules file .*absent"):
        rules.load(str(tmp_path / "absent"))


def test_the_first_dimension_varies_fastest():
    groups = grid.groups_in_order([("tp", 2), ("cp", 3), ("dp", 2)], 9)
    assert groups == {"tp": [8, 9], "cp": [7, 9, 11], "dp": [3, 9]}


@pytest.mark.parametrize(
    ("order", "positions"),
    [("zigzag", [0, 1, 6, 7]), ("contiguous", [0, 1, 2, 3]), ("striped", [0, 2, 4, 6])],
)
def test_the_first_ranks_share_of_eight_tokens(order, positions):
    ranges = axes.split_sequence(order, 0, 8, 2, 0)
    assert [start + i for start, length in ranges for i in range(length)] == positions
    assert axes.split_sequence(order, 0, 9, 2, 0) is None
