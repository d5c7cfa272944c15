"""What commands share: common options, flags made from settings, and safe output."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Coroutine
from functools import wraps
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

import typer
from pydantic import ValidationError
from pydantic_core import to_json
from rich.console import Console
from rich.text import Text

from runlane.schemas.errors import DefinitionError

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo
    from pydantic_settings import BaseSettings

P = ParamSpec("P")
T = TypeVar("T")

RedisUrl = Annotated[
    str | None,
    typer.Option("--redis", envvar="RUNLANE_REDIS", metavar="<url>", help="Default: redis://localhost:6379."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]

# Control characters, those that reorder or break a line, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


out = _Console(markup=False, emoji=False, highlight=False)
err = _Console(markup=False, emoji=False, highlight=False, stderr=True)


def safe(text: object, style: str = "", *, lines: bool = False) -> Text:
    """Untrusted text, with no markup and its control characters spelled out. `lines` keeps line breaks and tabs."""
    plain = str(text).replace("\r\n", "\n")
    plain = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], plain)
    return Text(plain if lines else plain.replace("\n", " ").replace("\t", " "), style)


def print_json(value: Any) -> None:
    """Print a model, or plain data, as one line of JSON."""
    text = to_json(value).decode()
    print(_UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text), flush=True)


def report(words: str, as_json: bool, /, **facts: Any) -> None:
    """Say what a command did: in words, or as facts for a script."""
    if as_json:
        print_json(facts)
    else:
        print(safe(words).plain)


def run_async(body: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Let a command be an `async def`. Goes under `@commands.command()`."""

    @wraps(body)
    def command(*args: P.args, **kwargs: P.kwargs) -> T:
        return asyncio.run(body(*args, **kwargs))

    return command


def with_settings(
    kind: "type[BaseSettings]", parameter: str = "settings", *, without: tuple[str, ...] = ()
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Give a command a flag for each field of `kind`, and pass it the settings as `parameter`.

    A flag beats its variable, which beats the default. Stack it for two classes: fields of one name share a flag.
    """
    fields = {name: field for name, field in kind.model_fields.items() if name not in without}

    def decorate(body: Callable[..., T]) -> Callable[..., T]:
        own = {name: one for name, one in inspect.signature(body).parameters.items() if name != parameter}

        @wraps(body)
        def command(**arguments: Any) -> T:
            given = {name: arguments[name] for name in fields if arguments[name] not in (None, [])}
            return body(**{name: arguments[name] for name in own}, **{parameter: _settings(kind, given)})

        flags = [_flag(kind, name, field) for name, field in fields.items() if name not in own]
        parameters = [*(one.replace(kind=one.KEYWORD_ONLY) for one in own.values()), *flags]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        return command

    return decorate


def _flag(kind: "type[BaseSettings]", name: str, field: "FieldInfo") -> inspect.Parameter:
    """Flags take text, as variables do, so that the settings class alone says what is valid."""
    shape = _shape(field.annotation)
    default = field.default if field.repr and not field.is_required() and not field.default_factory else None
    if isinstance(default, list | tuple):
        default = ",".join(map(str, default))
    shown = f"{default:.10g}" if isinstance(default, float) else str(default)
    notes = f"env var: {_variable(kind, name)}" + ("" if default in (None, "") else f"; default: {shown}")
    choices = f"<{'|'.join(map(str, get_args(shape)))}>" if get_origin(shape) is Literal else None
    option = typer.Option(
        f"{_dashed(name)}/{_dashed(f'no_{name}')}" if shape is bool else _dashed(name),
        help=f"{' '.join((field.description or '').split())}  [{notes}]",
        metavar=choices or {int: "<int>", float: "<float>", bool: None}.get(shape, "<str>"),
        show_default=False,
    )
    accepts = bool if shape is bool else list[str] if get_origin(shape) in (list, tuple, set, frozenset) else str
    annotation = Annotated[accepts | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _shape(annotation: Any) -> Any:
    """The type, without its constraints and without `| None`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _shape(next(part for part in get_args(annotation) if part is not NoneType))
    return annotation


def _settings(kind: "type[BaseSettings]", given: dict[str, Any]) -> "BaseSettings":
    from pydantic_settings import NoDecode, SettingsError

    try:
        for name, value in given.items():
            field = kind.model_fields[name]
            if NoDecode in field.metadata:  # the class reads its own text, with commas between items
                given[name] = ",".join(value) if isinstance(value, list) else value
            elif get_origin(_shape(field.annotation)) is dict:
                given[name] = _decoded(name, value)
        return kind(**given)
    except SettingsError as error:
        raise DefinitionError(f"A RUNLANE_* variable is not valid JSON: {error}") from None
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name, message = str(next(iter(problem["loc"]), "")), problem["msg"].removeprefix("Value error, ")
            from_flag = name in given or problem["type"] == "missing"
            problems.append(f"{_dashed(name) if from_flag else _variable(kind, name)}: {message}" if name else message)
        raise DefinitionError("; ".join(problems)) from None


def _decoded(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise DefinitionError(f"{_dashed(name)} takes a JSON object: {error}") from None


def _dashed(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _variable(kind: "type[BaseSettings]", name: str) -> str:
    return f"{kind.model_config.get('env_prefix', '')}{name}".upper()
