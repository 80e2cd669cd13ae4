"""Every finished answer validates, or the type is refused by name."""

import dataclasses
import enum
import itertools
import json
import random
import re
import typing
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired
from uuid import UUID

import pytest

pytest.importorskip("llguidance")
pytest.importorskip("pydantic")

import pydantic
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, TypeAdapter, create_model
from typing_extensions import TypedDict

import walks
from pagedllm import InvalidRequestError
from pagedllm.text.schemas.classes import class_schema
from pagedllm.text.schemas.ranges import integers


@pytest.fixture(autouse=True)
def no_trial_process(monkeypatch):
    monkeypatch.setattr("pagedllm.text.grammars.grammar.check_cost", lambda *_: None)


class Level(enum.IntEnum):
    LOW = -1
    HIGH = 20


class Colour(enum.Enum):
    RED = "r.d"
    BLUE = '蓝 "b"'


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    purrs: bool = True


class Dog(BaseModel):
    kind: Literal["dog", "pup"] = "dog"
    friend: "Annotated[Cat | Dog, Field(discriminator='kind')] | None" = None


class Point(NamedTuple):
    x: int
    y: bool = False


class Named(BaseModel):
    model_config = ConfigDict(validate_by_alias=False, validate_by_name=True)
    own: int = Field(alias="other")


class Trimmed(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, str_min_length=2, str_max_length=3, allow_inf_nan=False)
    text: str
    size: float


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


NOON = datetime(2024, 2, 28, 12)
EAST = timezone(timedelta(hours=9))
KEYS = [
    *(str, int, bool, float, Level, Colour, UUID, date, datetime, Literal["a", "b|"], pydantic.UUID4, timedelta),
    *(limited(int, gt=-12, le=230), limited(str, pattern="^k[0-9]$"), limited(str, min_length=1, max_length=2)),
]
LEAVES = [
    *KEYS,
    *(None, Any, bytes, time, Decimal, Path, IPv4Address, IPv6Address, Point, Named, Trimmed, Literal[1, "a", None]),
    *(pydantic.StrictInt, pydantic.StrictFloat, pydantic.FiniteFloat, pydantic.SecretStr, pydantic.ByteSize),
    *(pydantic.NaiveDatetime, pydantic.AwareDatetime, pydantic.PastDatetime, pydantic.FutureDatetime),
    *(pydantic.PastDate, pydantic.FutureDate, pydantic.HttpUrl, pydantic.AnyUrl, pydantic.FileUrl),
    *(pydantic.PostgresDsn, pydantic.NegativeInt, pydantic.NegativeFloat, pydantic.PositiveFloat, pydantic.JsonValue),
    *(Hashable, set, set[Level], frozenset[int], tuple[()], Counter[str], OrderedDict[int, bool]),
    limited(Cat | Dog, discriminator="kind"),
    limited(float, gt=-1, lt=1),
    limited(float, gt=0.25, le=0.3),
    limited(float, multiple_of=0.01),
    limited(int, multiple_of=7, ge=-30),
    limited(int, ge=-(2**63), le=2**63 - 1),
    limited(int | float, gt=3, lt=5),
    limited(bytes, min_length=1, max_length=3),
    limited(Decimal, strict=True),
    limited(Decimal, gt=0, lt=10),
    limited(Decimal, max_digits=3),
    limited(Decimal, decimal_places=1),
    limited(Decimal, max_digits=2, decimal_places=2),
    limited(Decimal, max_digits=5, decimal_places=2, ge=0),
    limited(Decimal, max_digits=4, gt=-5, le=50),
    limited(Decimal, multiple_of=Decimal("0.25")),
    limited(date, gt=date(2023, 12, 30), lt=date(2024, 3, 2)),
    limited(date, strict=True),
    limited(time, ge=time(9), lt=time(17, 30)),
    limited(datetime, gt=NOON, le=NOON + timedelta(days=2)),
    limited(datetime, ge=NOON.replace(tzinfo=EAST), lt=NOON.replace(tzinfo=UTC)),
    limited(timedelta, gt=timedelta(minutes=90), le=timedelta(days=2)),
    limited(deque[bool], min_length=1, max_length=2),
    limited(Sequence[bool], max_length=1),
    limited(set[bool], min_length=1, max_length=1),
    limited(dict[int, bool], min_length=1, max_length=2),
    pydantic.constr(strip_whitespace=True, min_length=1, max_length=2),
]


def assert_answers_validate(shape, count, seed=0):
    found, adapter = walks.answers(shape, count, seed), TypeAdapter(shape)
    for answer in found:
        adapter.validate_json(answer)
    return len(found)


@pytest.mark.parametrize("kind", LEAVES, ids=lambda kind: re.sub(r"\W+", " ", str(kind))[-60:])
def test_the_answers_for_each_type_validate(kind):
    assert assert_answers_validate(create_model("Shape", v=(kind, ...)), 30) >= 10


def late(kind, *limits, **named):
    return Annotated[kind, pydantic.AfterValidator(lambda value: value), *limits, Field(**named)]


def answers_validate(kind, count=30):
    return assert_answers_validate(create_model("Shape", v=(kind, ...), again=(Level, Level.LOW)), count)


LATE = {
    "pattern": late(str, pattern="^k[0-9]$"),
    "two patterns": late(limited(str, pattern="^[ab]{2}$"), pattern="^a"),
    "pattern of changed text": late(str, pydantic.StringConstraints(to_lower=True, pattern="^(A|b)$")),
    "length of stripped text": late(pydantic.constr(strip_whitespace=True), min_length=1, max_length=1),
    "pattern on a union": limited(int | str, pattern="^k$"),
    "length on a union": limited(int | str | list[bool], max_length=1),
    "length on None": late(str | None, max_length=2),
    "length of bytes": late(bytes, max_length=2),
    "length of a secret": limited(pydantic.SecretStr, min_length=2, max_length=3),
    "length of a tuple": late(tuple[bool, bool], max_length=5),
    "length of secret bytes": limited(pydantic.SecretBytes, max_length=2),
    "a looser bound": late(limited(int, ge=0, le=1), le=500),
    "bound on an enum": late(Level, gt=0),
    "bound on a date": late(date, ge=date(9999, 1, 1)),
    "digits": late(Decimal, max_digits=2),
    "short URL": limited(pydantic.HttpUrl, max_length=12),
    "long URL": limited(pydantic.AnyUrl, min_length=15, max_length=16),
    "file URL": limited(pydantic.FileUrl, min_length=11, max_length=11),
}


@pytest.mark.parametrize("name", LATE)
def test_a_limit_on_the_finished_value_is_enforced(name):
    assert answers_validate(LATE[name]) >= 10


@pytest.mark.parametrize("limits", [{}, {"max_length": 9}, {"max_length": 200}, {"pattern": "^a@[aB].com$"}], ids=str)
def test_email_addresses_validate(limits):
    pytest.importorskip("email_validator")
    assert answers_validate(limited(pydantic.EmailStr, **limits), 60) >= 10


def any_type(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    inner, other = any_type(rng, depth - 1), any_type(rng, rng.randrange(depth))
    wrappers = [
        lambda: limited(list[inner], max_length=2),
        lambda: tuple[inner, other],
        lambda: typing.Union[inner, other, None],  # noqa: UP007
        lambda: dict[rng.choice(KEYS), inner],
        lambda: any_class(rng, depth - 1),
    ]
    return rng.choice(wrappers)()


def any_class(rng, depth):
    name, first, second = f"C{rng.getrandbits(32)}", any_type(rng, depth), any_type(rng, rng.randint(0, depth))
    config = ConfigDict(strict=rng.random() < 0.3, extra=rng.choice(["ignore", "forbid"]))
    alias = rng.choice([None, "a b", AliasChoices(AliasPath("x", 0), "y")])
    makers = [
        lambda: create_model(name, __config__=config, a=(first, Field(validation_alias=alias)), b=(second, None)),
        lambda: TypedDict(name, {"a": first, "b": NotRequired[second]}),
        lambda: dataclasses.make_dataclass(name, [("a", first), ("b", second)]),
    ]
    return rng.choice(makers)()


@pytest.mark.parametrize("seed", range(60))
def test_the_answers_for_generated_classes_validate(seed):
    assert assert_answers_validate(any_class(random.Random(seed), depth=seed % 3), 8, seed) > 0


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (date, "2024-02-29"),
        (date, "2000-02-29"),
        (pydantic.NaiveDatetime, "2024-05-01T09:30:00"),
        (pydantic.PastDate, "1999-12-31"),
        (pydantic.HttpUrl, "https://en.wikipedia.org:443/wiki/A_(b)?c=d%20e#f"),
        (limited(timedelta, le=timedelta(days=1)), "PT90M"),
        (Decimal, "12345678901234567890.50"),
        (pydantic.HttpUrl, "https://example.com"),
        (limited(pydantic.HttpUrl, max_length=60), "https://example.com:8080/a/b.html?c=d%20e#f"),
        (late(str, pattern="^k[0-9]$"), "k1"),
        (Decimal, 12.5),
        (limited(Decimal, gt=0, max_digits=5, decimal_places=2), 999.99),
        (limited(Decimal, gt=0, max_digits=5, decimal_places=2), 12.5),
        (limited(Decimal, gt=0, max_digits=5, decimal_places=2), 12),
        (limited(float, gt=0, lt=1), 0.999),
        (limited(float, gt=1, lt=2), 1.001),
        (limited(float, gt=-1, lt=1), -0.9),
        (limited(float, gt=-1, lt=1), 0.12345678),
        (limited(float, lt=100), 99),
        (limited(float, lt=0.5), 0.4),
        (limited(Decimal, gt=0, max_digits=5, decimal_places=2), 999.9),
        (dict[Level, int], {"20": 1, "-1": 2}),
        (set[str], ["b", "a"]),
    ],
)
def test_ordinary_values_can_still_be_written(kind, value):
    assert walks.can_write(json.dumps({"v": value}), json=create_model("Shape", v=(kind, ...)))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (date, '"1900-02-29"'),
        (date, '"0000-01-01"'),
        (pydantic.HttpUrl, '"http://a:65536"'),
        (limited(float, lt=1), "0.99999999999999999"),
        (limited(int, le=2**63 - 1), str(2**63)),
        (pydantic.FiniteFloat, "1e999"),
        (late(float, allow_inf_nan=False), "1e999"),
        (limited(pydantic.HttpUrl, max_length=11), '"http://abcd"'),
        (limited(pydantic.HttpUrl, max_length=11), '"http://a/?\'"'),
        (limited(pydantic.HttpUrl, min_length=11), '"http://a:80/"'),
        (limited(pydantic.HttpUrl, min_length=11), '"http://a/b/.."'),
    ],
)
def test_values_that_chance_would_miss_cannot_be_written(kind, text):
    shape, answer = create_model("Shape", v=(kind, ...)), f'{{"v": {text}}}'
    with pytest.raises(pydantic.ValidationError):
        shape.model_validate_json(answer)
    assert not walks.can_write(answer, json=shape)


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        (complex, "'v' is complex"),
        (pydantic.Json[int], "'v' is Json"),
        (pydantic.ImportString, "ImportString"),
        (pydantic.FilePath, "file-path"),
        (pydantic.Base64Str, "base64"),
        (type[int], "a class"),
        (limited(set[int], min_length=2), "uniqueItems"),
        (limited(dict[str, int], min_length=2), "min_length"),
        (limited(int, validation_alias=AliasPath("a", 0)), "AliasPath"),
        (dict[tuple[int, int], int], "keys"),
        (Literal[Colour.RED], "Literal"),
        (set[Cat], "hashed"),
        (limited(Path, max_length=20), "'v' is within max_length=20"),
        (limited(pydantic.HttpUrl, pattern="^h"), "'v' is within pattern"),
        (limited(pydantic.KafkaDsn, max_length=20), "max_length=20"),
        (late(set[int], min_length=2), "uniqueItems"),
        (late(float, multiple_of=0.1), "multiple_of=0.1"),
    ],
)
def test_what_cannot_be_ensured_is_refused_by_name(kind, named):
    with pytest.raises(InvalidRequestError, match=named):
        walks.starter(json=create_model("Shape", v=(kind, ...)))()


class Person(typing.TypedDict):
    age: Annotated[int | None, None, "In years."]
    children: NotRequired[list["Person"]]


def test_a_typed_dict_from_typing_keeps_its_none_its_descriptions_and_its_recursion():
    assert walks.can_write('{"age": 30, "children": [{"age": null}]}', json=Person)
    assert not walks.can_write('{"age": 30, "children": [{}]}', json=Person)
    assert class_schema(Person)["$defs"]["Person"]["properties"]["age"]["description"] == "In years."


@pytest.mark.parametrize("part", [{"type": "integer"}, {"type": "integer", "enum": [1]}, {"$ref": "#/$defs/number"}])
@pytest.mark.parametrize("nullable", [True, False])
def test_nullable(part, nullable):
    schema = {"properties": {"a": part | {"nullable": nullable}}, "$defs": {"number": {"type": "integer"}}}
    written = [walks.can_write(f'{{"a": {value}}}', json=schema) for value in ("1", "null", "true")]
    assert written == [True, nullable, False]


def test_a_plain_schema_of_a_tagged_union_requires_the_tag():
    schema = TypeAdapter(limited(Cat | Dog, discriminator="kind")).json_schema()
    assert walks.can_write('{"kind": "cat"}', json=schema)
    assert not walks.can_write('{"purrs": true}', json=schema)


@pytest.mark.parametrize(("low", "high"), [(0, 0), (-130, 1017), (19, 200), (-99, -10), (None, -7), (95, None)])
def test_a_range_of_integers(low, high):
    numbers, pattern = range(-1200, 1200), re.compile(integers(low, high))
    expected = [n for n in numbers if (low is None or low <= n) and (high is None or n <= high)]
    assert [n for n in numbers if pattern.fullmatch(str(n))] == expected


@pytest.mark.parametrize("more", [{}, {"multipleOf": 0.01}])
def test_open_bounds_allow_what_lies_between_them_and_nothing_else(more):
    ends = [None, -2, -1, -0.5, 0, 0.5, 1, 1.5, 10]
    texts = [
        sign + text for sign in ("", "-") for text in ("0.01", "0.4", "0.5", "0.9", "1", "1.0", "1.4", "2", "9", "10")
    ]
    for low, high in itertools.combinations([*ends, None], 2):
        bounds = {key: end for key, end in (("exclusiveMinimum", low), ("exclusiveMaximum", high)) if end is not None}
        start = walks.starter(json={"type": "number", **bounds, **more})
        for text in ["0", "0.0", *texts]:
            inside = (low is None or low < float(text)) and (high is None or float(text) < high)
            assert walks.accepts(start(), text) == inside, (low, high, text)
        assert not (high == 0 and walks.accepts(start(), "-0.0"))
