"""Reads Python signatures from source text, and finds what a change of one would break."""

import ast
import inspect
from inspect import Parameter, Signature

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parse_signature(parameters, constants=None):
    """Returns the signature of text such as "a, *, b=1", whose defaults may name the constants."""
    return inspect.signature(eval(f"lambda {parameters}: None", dict(constants or {})))


def definitions_in(path):
    """Returns the functions and classes of a module by name, and its literal constants.

    The module is not run. What it imports from a module beside it is included.
    """
    definitions, constants = {}, {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name] = node
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant | ast.List):
            try:
                constants[ast.unparse(node.targets[0])] = ast.literal_eval(node.value)
            except ValueError:
                continue
        elif isinstance(node, ast.ImportFrom) and node.level == 1 and node.module:
            source = path.parent / f"{node.module}.py"
            if not source.exists():  # The native module has no source to read.
                continue
            inner_definitions, inner_constants = definitions_in(source)
            for inner, outer in (inner_definitions, definitions), (inner_constants, constants):
                outer |= {a.asname or a.name: inner[a.name] for a in node.names if a.name in inner}
    return definitions, constants


def signature_in(path, name):
    """Returns the signature of "function" or "Class.method" in a module, without `self`."""
    definitions, constants = definitions_in(path)
    outer, _, method = name.partition(".")
    node = definitions[outer]
    if method:
        node = {getattr(member, "name", None): member for member in node.body}[method]
        del node.args.args[0]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return parse_signature(ast.unparse(node.args), constants)


def breaks(old: Signature, new: Signature):
    """Returns a line for each way in which a call that fits `old` fails or differs with `new`."""
    lines, current = [], list(new.parameters.values())
    for place, before in enumerate(old.parameters.values()):
        now = new.parameters.get(before.name)
        if before.kind in VARIADIC:
            places = [index for index, other in enumerate(current) if other.kind == before.kind]
            if not places or (before.kind == Parameter.VAR_POSITIONAL and places != [place]):
                lines.append(f"{before} is gone or has moved")
        elif now is None or now.kind not in NAMED:
            lines.append(f"{before.name} cannot be given by name")
        elif before.kind in POSITIONAL and (
            now.kind not in POSITIONAL or current[place:][:1] != [now]
        ):
            lines.append(f"{before.name} is not at position {place}")
        elif before.default is not Parameter.empty and now.default != before.default:
            lines.append(f"the default of {before.name} is not {before.default!r}")
    added = [now for now in current if now.name not in old.parameters and now.kind not in VARIADIC]
    return lines + [f"{now.name} is required" for now in added if now.default is Parameter.empty]
