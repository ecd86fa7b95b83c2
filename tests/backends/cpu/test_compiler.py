import pytest

from tests.support.kernels import python

POOL = "assert sd.max_pool(np.arange(4.0), 2, layout='L').tolist() == [1, 3]"


def compilations(cache, script=POOL):
    return python(script, STRIDA_CACHE_DIR=cache, STRIDA_DEBUG=1).stderr.count("compiled in")


def test_a_warm_start_generates_nothing(tmp_path):
    assert [compilations(tmp_path), compilations(tmp_path)] == [2, 0]


def test_a_damaged_cache_is_mended(tmp_path):
    compilations(tmp_path)
    truncated, flipped = tmp_path.iterdir()
    truncated.write_bytes(truncated.read_bytes()[:100])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    assert [compilations(tmp_path), compilations(tmp_path)] == [2, 0]


@pytest.mark.parametrize("folder", ["/proc/strida", "/proc", "/dev/null"])
def test_a_cache_that_nobody_can_write_costs_only_time(folder):
    assert compilations(folder) == 2


def test_image_sizes_share_kernels(tmp_path):
    script = """
        for height, width in np.random.default_rng(0).integers(300, 900, (40, 2)):
            photo = np.zeros((height, width, 3), np.uint8)
            sd.max_pool(photo, 3, stride=2, padding=1, layout="HWC")
    """
    assert compilations(tmp_path, script) <= 4


@pytest.mark.parametrize(("level", "text"), [(3, "define i64 @strida_"), (4, ".globl")])
def test_debug_levels_show_the_code(level, text):
    assert text in python(POOL, STRIDA_DEBUG=level).stderr
