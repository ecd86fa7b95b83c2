"""The table of supported operators. `python -m strida.onnx.listing` prints docs/operators.md."""

from collections import defaultdict

import onnx

from strida.onnx.operators import TABLE

PAGE = """# ONNX operators

`python -m strida.onnx.listing` prints this page.
[ONNX models](onnx.md) has the types and the limits.

| Family | Operators |
|---|---|
{}
"""


def page() -> str:
    families = defaultdict(list, {"creation": ["Constant"]})
    for name, operator in TABLE.items():
        families[operator.function.__module__.rpartition(".")[2]].append(name)
    rows = {
        family.replace("_", " ").capitalize(): names for family, names in sorted(families.items())
    }
    expanded = rows.setdefault("Expanded from ONNX's functions", [])
    missing = rows.setdefault("**Not supported**", [])
    for schema in onnx.defs.get_all_schemas():
        name = f"{schema.domain}.{schema.name}".lstrip(".")
        if name not in TABLE and name != "Constant":
            is_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
            (expanded if is_function else missing).append(name)
    return PAGE.format(
        "\n".join(f"| {key} | {', '.join(sorted(names))} |" for key, names in rows.items())
    )


if __name__ == "__main__":
    print(page(), end="")
