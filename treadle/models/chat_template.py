"""Rendering a model's chat template. The template comes from the model's file, so it runs in jinja2's sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cache, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treadle.errors import InputError


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@cache
def _compile(source: str) -> Template:
    """The options and helpers are those that templates are written against in transformers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    helpers = {"raise_exception": _refuse, "strftime_now": lambda layout: datetime.now().strftime(layout)}
    return environment.from_string(source, globals=helpers)


def render(source: str, variables: Mapping[str, Any]) -> str:
    try:
        return _compile(source).render({"tools": None, "documents": None, **variables})
    except Exception as error:  # a template's expressions can raise anything that Python's can
        raise InputError(f"the model's chat template failed: {error}") from error
