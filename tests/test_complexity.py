import ast
from pathlib import Path

from radon.complexity import cc_visit_ast

SOURCE = Path(__file__).parent.parent / "src"
MAX_COMPLEXITY = 15


def test_no_function_has_more_branches_than_a_reader_can_follow():
    # Each is measured alone, since radon leaves nested functions, and classes inside them, out of a file's list.
    complexities = {
        f"{path.relative_to(SOURCE)}:{node.lineno} {node.name}": cc_visit_ast(node)[0].complexity
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
    }
    assert complexities
    too_complex = [f"{place}: {value}" for place, value in sorted(complexities.items()) if value > MAX_COMPLEXITY]
    assert not too_complex, "\n".join(too_complex)
