"""Gives a script's own variables, arguments and functions names that say nothing."""

import ast


def renamed(text):
    """The script before and after, with each statement on the same line in both."""
    tree = ast.parse(text)
    before = ast.unparse(tree)
    nodes = list(ast.walk(tree))
    methods = {item for node in nodes if isinstance(node, ast.ClassDef) for item in node.body}
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef) and node not in methods}
    imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    # A library may pass a method's arguments by name, and reads a class's attributes by name.
    fixed = {arg.arg for node in methods if isinstance(node, ast.FunctionDef) for arg in node.args.args}
    fixed |= {name.id for node in methods if not isinstance(node, ast.FunctionDef) for name in _names(node)}
    bound = {name.id for name in _names(tree) if isinstance(name.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)} | functions
    new = {name: f"v{number}" for number, name in enumerate(sorted(bound - imported - fixed))}
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in functions:
            for keyword in node.keywords:
                keyword.arg = new.get(keyword.arg, keyword.arg)
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = new.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = new.get(node.arg, node.arg)
        elif isinstance(node, ast.FunctionDef) and node not in methods:
            node.name = new.get(node.name, node.name)
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            node.names = [new.get(name, name) for name in node.names]
    return before, ast.unparse(tree)


def _names(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
