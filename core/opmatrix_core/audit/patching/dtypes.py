"""Add a dtype to an entry, or remove one, for one device and direction and for no other."""

import ast
from collections.abc import Mapping

from opmatrix_core.audit.patching import gates
from opmatrix_core.audit.patching.edits import Editor, NotPlain
from opmatrix_core.audit.patching.gates import ALWAYS, NEVER
from opmatrix_core.audit.source import DECIDING, Entry, dtype_named
from opmatrix_core.nouns import Direction

Scope = tuple[str, Direction]  # a device and a direction
Listing = Mapping[str, str]  # by torch's name for a dtype, the gate under which it is listed

_MODULE = "torch.testing._internal.common_dtype"
_WITH_FLOAT32 = (
    "floating_types",
    "floating_and_complex_types",
    "all_types",
    "all_types_and_complex",
)
# Each of PyTorch's sets, and the function that gives that set and its own arguments.
_OPEN = {name: f"{name}_and" for name in (*_WITH_FLOAT32, "integral_types", "complex_types")}
_OPEN["empty_types"] = "custom_types"
_CLOSED = {opened: name for name, opened in _OPEN.items()}


def gate_of(entry: Entry, scope: Scope, dtype: str) -> str:
    """Returns the condition under which the entry lists the dtype today."""
    return _listing(_deciding(entry, scope)).get(dtype, NEVER)


def has_backward(entry: Entry) -> bool:
    given = entry.keywords.get("supports_autograd")
    return not given or ast.unparse(given.value) != "False"


def edit(editor: Editor, entry: Entry, wanted: Mapping[Scope, Listing]) -> None:
    """A keyword that others inherit from may change, so those that must not are written out."""
    dtypes = sorted({dtype for listing in wanted.values() for dtype in listing})
    given = entry.keywords
    after: dict[str, Listing] = {}  # by keyword
    texts: dict[str, str] = {}
    for scope, (keyword, *fallbacks) in DECIDING.items():
        if scope[1] == "backward" and not has_backward(entry):
            continue
        before = {dtype: gate_of(entry, scope, dtype) for dtype in dtypes}
        listing = {**before, **wanted.get(scope, {})}
        inherited = next((after[other] for other in fallbacks if other in after), None)
        if keyword in given or listing != inherited:
            after[keyword] = listing
            changes = {dtype: gate for dtype, gate in listing.items() if gate != before[dtype]}
            if changes or keyword not in given:
                texts[keyword] = _rewritten(editor, _deciding(entry, scope), changes)
    anchor = given["dtypes"]
    for keyword in after:
        anchor = given.get(keyword, anchor)
        if keyword not in given:
            editor.add_after(anchor, f"{keyword}={texts[keyword]}")
        elif keyword in texts:
            editor.replace(anchor.value, texts[keyword])


def _deciding(entry: Entry, scope: Scope) -> ast.Call:
    given = entry.keywords
    if entry.inner or "dtypes" not in given:
        raise NotPlain("its dtypes are not written in its entry")
    value = next(given[key].value for key in DECIDING[scope] if key in given)
    if not isinstance(value, ast.Call) or ast.unparse(value.func) not in (*_OPEN, *_CLOSED):
        raise NotPlain("its dtypes are not a plain list")
    return value


def _listing(call: ast.Call) -> Listing:
    name = ast.unparse(call.func)
    listing = {"float32": ALWAYS} if _CLOSED.get(name, name) in _WITH_FLOAT32 else {}
    return listing | {k: gate for node in call.args for k, gate in _argument(node).items()}


def _argument(node: ast.expr) -> Listing:
    match node:
        case ast.Attribute() if dtype := dtype_named(node):
            return {dtype: ALWAYS}
        case ast.Starred(ast.IfExp(gate, ast.List(listed), ast.List([]))):
            return {dtype: ast.unparse(gate) for one in listed for dtype in _argument(one)}
        case ast.Starred(ast.Name(name)) if name.endswith("int_types"):
            return {}
    raise NotPlain("its dtypes are not a plain list")


def _rewritten(editor: Editor, call: ast.Call, changes: Listing) -> str:
    if not changes:
        return editor.text(call)
    name = ast.unparse(call.func)
    closed = _CLOSED.get(name, name)
    if "float32" in changes and closed in _WITH_FLOAT32:
        raise NotPlain(f"torch.float32 is part of {closed}")
    arguments: list[str] = []
    anew: dict[str, str] = {}
    for node in call.args:
        if _argument(node).keys() & changes.keys():
            anew |= _argument(node)
        else:
            arguments.append(editor.text(node))
    anew |= changes
    for gate in sorted(set(anew.values()) - {NEVER}, key=lambda gate: (gate != ALWAYS, gate)):
        listed = ", ".join(f"torch.{dtype}" for dtype in anew if anew[dtype] == gate)
        arguments.append(listed if gate == ALWAYS else f"*[{listed}] if {gate} else []")
        for needed in gates.names_in(gate):
            editor.need(gates.MODULE, needed)
    editor.need(_MODULE, function := _OPEN[closed] if arguments else closed)
    return editor.call(call, arguments, function)
