"""The tensor inspector, in a real window."""

FULL_NAN = "--tp 2 --cp 2 --level full --inject nan@layers.1.mlp.fc1,rank=3,step=1"
STATISTICS, PIECES, PROFILE, VALUES = (f"inspector.view.{i}" for i in range(4))


def test_a_nan_shows_in_every_view_and_at_every_zoom(viewer, trace_of):
    window = viewer(trace_of(FULL_NAN))
    shown = window.state.shown
    assert shown["inspector.tensor"] == "layers.1.mlp.fc1 output"
    assert shown["inspector.history"] == "Over 2 steps"
    # One in each of the four microbatches.
    element = shown["inspector.alert"].removeprefix("4 NaN; the first at ")
    assert element.endswith(" on rank 3")
    element = element.removesuffix(" on rank 3")

    assert window.click(PROFILE).shown["inspector.profile.non_finite"] == "4"

    whole = window.click(VALUES).shown
    assert whole["inspector.values.non_finite"] == "4"
    assert whole["inspector.values.peak"] == f"{element}: NaN"
    elements = int(shown["inspector.figure.Elements"].replace(",", ""))
    assert whole["inspector.histogram"] == str(elements - 4)
    closer = window.scroll("inspector.values.peak", 2).shown
    assert closer["inspector.values.window"] != whole["inspector.values.window"]
    assert closer["inspector.values.peak"] == f"{element}: NaN"

    # Each sequence of the pack is cut in zigzag on its own.
    held = window.click(PIECES).shown["inspector.pieces.row.0"]
    assert "sample 0, positions 0-3, 12-23, 42-47" in held
    assert window.click("inspector.pieces.row.0").selection["rank"] == 0

    window.click(STATISTICS)
    earlier = window.click("inspector.history.first")
    assert earlier.cursor["step"] == 0
    assert earlier.shown["inspector.tensor"] == "layers.1.mlp.fc1 output"
    assert earlier.shown["inspector.figure.NaN"] == "0"


def test_an_overwritten_mask_opens_on_its_batch_and_any_tensor_can_be_picked(viewer, sample):
    window = viewer(sample("moe_finetune.sh mask") / "trace")
    shown = window.state.shown
    assert shown["inspector.view"] == "Batch"
    assert shown["inspector.batch.Sequences"] == "1 sequence, 46 tokens and 18 of padding"
    assert "on rank 5 the mask spans" in shown["inspector.batch.Loss mask"]
    assert "no counted token on rank 5" in shown["inspector.batch.CP split"]
    assert window.click("inspector.batch.CP split").selection["rank"] == 7

    window.click("inspector.list.filter")
    window.type("0.attn.qkv out")
    picked = window.click("inspector.list.row.0")
    assert picked.selection["site"] == "layers.0.attn.qkv"
    assert picked.shown["inspector.tensor"] == "layers.0.attn.qkv output"
    flags = window.click(VALUES).shown["inspector.capture"]
    assert flags == "--level full --trace-steps 1 --trace-sites layers.0.attn.qkv"


def test_boundaries_built_after_the_split_lie_beside_the_true_ones(viewer, sample):
    shown = viewer(sample("rope_under_cp.sh") / "trace").state.shown
    assert shown["inspector.batch.Sequences"] == "1 sequence, 64 tokens and no padding"
    assert shown["inspector.batch.cu_seqlens, rank 0"] == "[0, 32]"
    assert shown["inspector.batch.cu_seqlens, rank 1"] == "[32]"
