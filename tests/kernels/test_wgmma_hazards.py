import pytest

from tools.wgmma_hazards import scan

# Its accumulators are R24 to R39, and it reads R8 to R11.
PRODUCT = "HGMMA.64x32x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
OTHER_PRODUCT = "HGMMA.64x32x16.F32.BF16 R56, gdesc[UR8], R56, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"


def hazards(*instructions):
    lines = [f"/*{16 * i:04x}*/  {text} ;" for i, text in enumerate([*instructions, "EXIT"])]
    return [hazard.split()[0] for hazard in scan("\n".join(lines))]


@pytest.mark.parametrize(
    "planted",
    [
        "FADD R2, -R39, R3",
        "MOV R24, RZ",
        "MOV R11, RZ",
        "LDS.128 R8, [R2]",
        "LDSM.16.M88.4 R5, [R2]",
        "IMAD.WIDE R7, R2, R3, R4",
        "SHFL.BFLY PT, R9, R2, 0x1, 0x1f",
        "STS.64 [R2], R23",
        "@P0 LDG.E R2, desc[UR6][R23.64]",
    ],
)
def test_touching_a_running_product_is_a_hazard_until_the_wait(planted):
    assert hazards(PRODUCT, planted, WAIT) == ["0x10"]
    assert hazards(PRODUCT, WAIT, planted) == []


@pytest.mark.parametrize("harmless", ["FADD R2, R8, R40", "STS [R8], R9", "UMOV UR24, 0x1", "MOV R12, R23"])
def test_other_registers_and_reading_an_operand_are_harmless(harmless):
    assert hazards(PRODUCT, harmless, WAIT) == []


def test_partial_wait_retires_only_the_older_product():
    assert hazards(PRODUCT, OTHER_PRODUCT, "WARPGROUP.DEPBAR.LE gsb0, 0x1", "MOV R24, RZ", "MOV R56, RZ") == ["0x40"]


def test_hazards_are_followed_round_loops_and_past_skipped_waits():
    assert hazards("MOV R8, RZ", PRODUCT, "@P0 BRA 0x0", WAIT) == ["0x0"]
    assert hazards(PRODUCT, "@!P1 BRA 0x30", WAIT, "MOV R2, R24") == ["0x30"]


def test_unreadable_disassembly_does_not_pass():
    with pytest.raises(ValueError, match="GMMA"):
        scan("")
