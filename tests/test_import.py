from tests.support.kernels import python


def test_importing_loads_no_kernel_generator_and_no_compiler():
    modules = python("import sys; print(*sys.modules)").stdout.split()
    slow = ("llvmlite", "strida.kernel", "strida.backends.gpu", "strida.compiler.passes")
    assert not [name for name in modules if name.startswith(slow)]
    assert "strida.backends.cpu.kernels" not in modules
