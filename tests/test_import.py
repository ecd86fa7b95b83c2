import re

from tests.support.kernels import python


def test_importing_loads_no_kernel_generator_and_no_compiler():
    modules = python("import sys; print(*sys.modules)").stdout.split()
    slow = ("llvmlite", "strida.kernel", "strida.backends.gpu", "strida.compiler.passes")
    assert not [name for name in modules if name.startswith(slow)]
    assert not [name for name in modules if re.match(r"strida.*cpu\.(conv|gemm|loops|pool)", name)]


def test_pooling_loads_no_convolution():
    script = "import sys; sd.max_pool(np.ones((1, 1, 4)), 2); print(*sys.modules)"
    modules = python(script).stdout.split()
    assert "strida.backends.cpu.pooling.forward" in modules
    assert not [name for name in modules if re.match(r"strida.*(cpu\.conv|fusion)", name)]


def test_onnx_loads_only_what_a_usual_model_needs():
    modules = python("import sys, strida.onnx; print(*sys.modules)").stdout.split()
    slow = ("llvmlite", "strida.kernel", "strida.compiler.fusion", "strida.compiler.profile")
    assert not [name for name in modules if name.startswith(slow)]
    assert not {"onnx", "strida.onnx.editing", "strida.onnx.operators.recurrent"} & {*modules}


def test_the_table_of_onnx_operators_is_whole_however_it_is_first_asked():
    for question in ("'LSTM' in TABLE", "TABLE['If']", "'Resize' in list(TABLE)"):
        python(f"from strida.onnx.operators import TABLE; assert {question}")
