"""A Griffe extension for what the source alone does not show, such as `te.exp`, which a function makes."""

import importlib
import inspect

import griffe


class LiveObjects(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for module in list(_public_modules(pkg)):
            live = importlib.import_module(module.path)
            module.exports = list(getattr(live, "__all__", ()))
            for name in module.exports:
                _complete(module, name, getattr(live, name))


def _public_modules(package):
    yield package
    for name, member in package.members.items():
        if not name.startswith("_") and not member.is_alias and member.is_module and "__all__" in member.members:
            yield from _public_modules(member)


def _complete(parent, name, value):
    known = _in_source(parent, name)
    if inspect.isclass(value):
        for member_name, member in inspect.getmembers(value):
            if not member_name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                _complete(known, member_name, member)
    elif isinstance(value, property):
        if known is None:
            parent.set_member(name, known := griffe.Attribute(name))
        known.docstring = griffe.Docstring(inspect.getdoc(value) or "", parent=known)
    elif callable(value) and (known is None or not (known.is_function and known.has_docstring)):
        docstring = griffe.Docstring(inspect.getdoc(value) or "")
        parent.set_member(name, griffe.Function(name, parameters=_parameters(value), docstring=docstring))


def _in_source(parent, name):
    try:
        member = parent.all_members[name]
        return member.final_target if member.is_alias else member
    except (KeyError, griffe.AliasResolutionError):
        return None


def _parameters(function):
    return griffe.Parameters(
        *(
            griffe.Parameter(
                name,
                kind=griffe.ParameterKind[parameter.kind.name.lower()],
                default=None if parameter.default is parameter.empty else repr(parameter.default),
            )
            for name, parameter in inspect.signature(function).parameters.items()
        )
    )
